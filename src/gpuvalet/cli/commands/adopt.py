import argparse

from gpuvalet.cli.arguments import whole_number
from gpuvalet.cli.dialogue import confirm
from gpuvalet.cli.job_options import add_claim_options, claim_fields
from gpuvalet.model.units import format_memory, listed
from gpuvalet.views.terminal import say, write


def configure(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Make a job of a running process and its children, with a claim on the GPUs that they are on. "
        "It prints the job's id. Its output and its exit code stay with whoever started it."
    )
    parser.epilog = """examples:
  gpu adopt 41233
  gpu adopt 41233 --mem 10G --time 4h --name finetune"""
    parser.add_argument("pid", type=whole_number(1, 1 << 30), metavar="PID")
    add_claim_options(parser)
    parser.add_argument("-y", "--yes", action="store_true", help="do not ask before putting a time limit on another's")


def run(args: argparse.Namespace) -> int:
    from gpuvalet.client.connection import ask
    from gpuvalet.model.records import job_from
    from gpuvalet.probe import procfs
    from gpuvalet.settings.home import Home

    request = {"op": "adopt", **claim_fields(args), "whole": True, "pid": args.pid, "command": procfs.argv(args.pid)}
    reply = ask(Home(), {**request, "agreed": args.yes})
    if "question" in reply:
        confirm(reply["question"])
        reply = ask(Home(), {**request, "agreed": True})
    job = job_from(reply["job"])
    write(f"{job.id}\n")
    claims = [f"{format_memory(g.memory_mib)} of {g.label}" if g.memory_mib else g.label for g in job.grants]
    for line in (f"process {args.pid} is job {job.id}, and holds {listed(claims or ['no GPU'])}", *reply["notes"]):
        say(line)
    return 0
