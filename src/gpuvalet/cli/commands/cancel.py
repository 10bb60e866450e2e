import argparse
import time

from gpuvalet.cli.arguments import add_question_options
from gpuvalet.cli.job_options import add_targets_or_all, selection
from gpuvalet.cli.terminal import confirm, say, write
from gpuvalet.model.errors import Failure
from gpuvalet.model.text import printable
from gpuvalet.model.units import plural

_UNKILLABLE_S = 10


def configure(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Take jobs off the queue. Running ones get SIGTERM, and SIGKILL after the grace time; "
        "it returns once they have ended. An admin is asked before others' jobs are cancelled."
    )
    parser.epilog = """examples:
  gpu cancel 12
  gpu cancel g12      a whole sweep"""
    add_targets_or_all(parser)
    add_question_options(parser)


def run(args: argparse.Namespace) -> int:
    from gpuvalet.daemon.client import ask, follow
    from gpuvalet.settings.home import Home

    home = Home()
    reply = ask(home, {"op": "cancel", **selection(args), "agreed": args.yes, "dry_run": args.dry_run})
    if "plan" in reply:
        lines = [f"would cancel {line}" for line in reply["plan"]]
        lines += [f"and {rest} more"] if (rest := len(reply["ids"]) - len(lines)) else []
        if args.dry_run:
            write("".join(f"{printable(line)}\n" for line in lines or ["nothing to cancel"]))
            return 0
        for line in lines:
            say(line)
        confirm(f"Cancel {plural(len(reply['ids']), 'job')}, {reply['others']} of them other people's?")
        reply = ask(home, {"op": "cancel", "targets": list(map(str, reply["ids"])), "agreed": True})
    deadline = time.monotonic() + reply["grace_s"] + _UNKILLABLE_S
    if reply["running"]:
        for _ in follow(home, {"op": "wait", "targets": list(map(str, reply["running"]))}, tick_s=1):
            if time.monotonic() > deadline:
                raise Failure("the job was killed, and has not ended yet.", "It may be stuck in the kernel; see `gpu`.")
    count = reply["changed"]
    if count:
        say(f"cancelled {plural(count, 'job')}")
    else:
        for job_id, state in reply["finished"]:
            say(f"job {job_id} has already ended ({state})")
    return 0
