import argparse

from gpuvalet.cli.job_options import add_targets
from gpuvalet.cli.terminal import say

_POLL_S = 0.1


def configure(parser: argparse.ArgumentParser) -> None:
    parser.description = "Show what submitted jobs printed. With several, each line begins with its job's id."
    parser.epilog = """examples:
  gpu logs 12
  gpu logs -f g12     follow a whole sweep"""
    add_targets(parser)
    parser.add_argument("-f", "--follow", action="store_true", help="go on until the jobs have ended")
    parser.add_argument("--json", action="store_true", help="print a JSON object for each line")


def run(args: argparse.Namespace) -> int:
    from gpuvalet.cli.views.log_output import LogOutput
    from gpuvalet.daemon.client import follow
    from gpuvalet.settings.home import Home

    request = {"op": "logs", "targets": args.targets, "follow": args.follow}
    output, exit_code = None, 0
    for reply in follow(Home(), request, tick_s=_POLL_S):
        if "ids" in reply:
            output = output or LogOutput(labelled=len(reply["ids"]) > 1, as_json=args.json)
            request["targets"] = [str(job_id) for job_id in reply["ids"]]
        if output is None:
            continue
        if "fd" in reply:
            output.add(reply["job"], reply["fd"])
        if "absent" in reply and not output.labelled and (reply["last"] or not reply["yet"]):
            say(f"job {reply['job']} {reply['absent']}.", "With -f it waits for that." if reply["yet"] else "")
            exit_code = int(not reply["yet"])
            break
        output.pump()
        if reply.get("last"):
            output.finish(reply["job"])
    return exit_code
