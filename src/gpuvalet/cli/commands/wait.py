import argparse

from gpuvalet.cli.job_options import add_targets_or_all, selection
from gpuvalet.cli.terminal import say


def configure(parser: argparse.ArgumentParser) -> None:
    parser.description = "Wait until jobs have ended. It exits as the first of them that failed did, or with 0."
    parser.epilog = """examples:
  gpu wait $(gpu submit -- python train.py) && echo trained
  gpu wait --all"""
    add_targets_or_all(parser)


def run(args: argparse.Namespace) -> int:
    from gpuvalet.daemon.client import follow
    from gpuvalet.settings.home import Home

    request = {"op": "wait", **selection(args)}
    for reply in follow(Home(), request):
        if "ids" in reply:
            request.update(targets=[str(job_id) for job_id in reply["ids"]], all=False)
    for job in reply["failed"]:
        reason = job["reason"] or job["state"]
        say(
            f"job {job['id']} {reason}"
            if reason.startswith(job["state"])
            else f"job {job['id']} {job['state']}: {reason}"
        )
    if reply["jobs"] > 1 and reply["failures"]:
        say(f"{reply['failures']} of {reply['jobs']} jobs did not succeed")
    return (reply["failed"][0]["exit_code"] or 1) if reply["failed"] else 0
