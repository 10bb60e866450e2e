from __future__ import annotations

import argparse
import time

from gpuvalet import __version__
from gpuvalet.cli.arguments import add_question_options
from gpuvalet.cli.terminal import confirm, say, write, write_json
from gpuvalet.model.errors import Failure
from gpuvalet.model.text import printable
from gpuvalet.model.units import listed, plural
from gpuvalet.settings.home import Home

_STOP_S = 15


def configure(parser: argparse.ArgumentParser) -> None:
    parser.description = "The daemon hands out the GPUs. For one user it starts by itself, and leaves when it is idle."
    parser.epilog = """examples:
  gpu daemon status
  sudo gpu daemon install       serve every user, from boot
  gpu daemon install --user     start your own at boot"""
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True, prog="gpu daemon")
    foreground = actions.add_parser("run", help="be the daemon, in the foreground")
    for flag in ("--on-demand", "--detached"):
        foreground.add_argument(flag, action="store_true", help=argparse.SUPPRESS)
    actions.add_parser("start", help="start it in the background, to stay")
    actions.add_parser("stop", help="stop it; running jobs go on")
    status = actions.add_parser("status", help="say whether it runs; exits 1 if not")
    status.add_argument("--json", action="store_true", help="print JSON")
    install = actions.add_parser("install", help="write and start a systemd unit; run it again to upgrade")
    install.add_argument("--user", action="store_true", help="for you alone, with no root")
    add_question_options(install)


def run(args: argparse.Namespace) -> int:
    home = Home()
    if args.action == "run":
        from gpuvalet.daemon.serve import serve

        serve(home, on_demand=args.on_demand, detached=args.detached)
    elif args.action == "start":
        from gpuvalet.daemon.launch import start

        start(home, stay=True)
    elif args.action == "stop":
        _stop(home)
    elif args.action == "install":
        _install(home, args)
    else:
        return _status(home, as_json=args.json)
    return 0


def _stop(home: Home) -> None:
    from gpuvalet.daemon.client import ask_if_up
    from gpuvalet.probe.identity import identify, living

    reply = ask_if_up(home, {"op": "stop"})
    if reply is None:
        say("the daemon is not running")
        return
    process, deadline = identify(reply["pid"]), time.monotonic() + _STOP_S
    while living(process):
        if time.monotonic() > deadline:
            raise Failure(f"the daemon, PID {reply['pid']}, has not ended.")
        time.sleep(0.01)
    if reply["running"] or reply["queued"]:
        say(f"stopped; {plural(reply['running'], 'running job')} and {reply['queued']} queued are kept for its return")
    if away := reply.get("services_away"):
        say(f"until `gpu daemon start`, nothing brings back {listed(away)}")


def _status(home: Home, *, as_json: bool) -> int:
    from gpuvalet.daemon.client import ask_if_up

    reply = ask_if_up(home, {"op": "ping"}, timeout_s=10) or {}
    log = "journalctl -u gpuvalet" if home.is_system else home.daemon_log
    if as_json:
        facts = {key: reply.get(key) for key in ("pid", "version", "mode", "paused", "config_error")}
        counts = {"running_jobs": reply.get("running"), "queued_jobs": reply.get("queued")}
        write_json(
            {"schema": 1, "running": bool(reply), **facts, **counts, "folder": home.folder, "socket": home.socket}
        )
    elif reply:
        jobs = f"{reply['running']} running, {reply['queued']} queued{', paused' if reply['paused'] else ''}"
        write(f"running: PID {reply['pid']}, {reply['mode']} mode, gpuvalet {reply['version']}\njobs:    {jobs}\n")
        write(f"files:   {printable(home.folder)}\nlog:     {printable(log)}\n")
    else:
        write(f"not running\nlog: {printable(log)}\n")
    if reply.get("config_error"):
        say(f"the configuration is not in force: {reply['config_error']}")
    if reply and reply["version"] != __version__:
        say(f"this command is gpuvalet {__version__}; restart the daemon to have it match")
    return 0 if reply else 1


def _install(home: Home, args: argparse.Namespace) -> None:
    from gpuvalet.daemon import install
    from gpuvalet.probe.containers import names_with_gpus

    steps = install.for_user(home) if args.user else install.for_everyone(home)
    at_risk = [] if args.user else sorted(names_with_gpus())
    if at_risk:
        say(
            f"installing reloads systemd, which can take the GPUs from running containers: {listed(at_risk)}.",
            "One that loses them reports `Unknown Error` until it is restarted.",
        )
    if args.dry_run:
        write("".join(f"would {printable(step.text)}\n" for step in steps))
        return
    if at_risk and not args.yes:
        confirm("Install anyway?")
    for step in steps:
        say(step.text)
        if remark := step.do():
            say(remark)
    install.wait_until_up(Home())
    say("the daemon is running, and starts at boot")
