from __future__ import annotations

import argparse

from gpuvalet.cli.arguments import whole_number
from gpuvalet.cli.commands.free import add_taking_options
from gpuvalet.model.errors import Failure


def configure(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "End processes that hold GPU memory, with the processes that they started: SIGTERM, and SIGKILL after "
        "the grace time. It shows them, asks, and checks that the memory came back."
    )
    parser.epilog = """examples:
  gpu kill 4242
  gpu kill 4242 4250 --force --yes      even though they work, unasked"""
    parser.add_argument("pids", nargs="+", type=whole_number(1, 1 << 30), metavar="PID", help="as `gpu` shows them")
    add_taking_options(parser, "even if they work, or are kept")


def run(args: argparse.Namespace) -> int:
    from contextlib import closing

    from gpuvalet.cli.taking import Taking
    from gpuvalet.policy.eligibility import may_end
    from gpuvalet.policy.freeing import Plan
    from gpuvalet.probe import procfs

    with closing(Taking(args, args.pids)) as taking:
        survey = taking.look()
        found = {pid for holder in survey.holders for pid, _ in holder.members}
        if stranger := next((pid for pid in args.pids if pid not in found), None):
            cause = f"PID {stranger} holds no GPU" if procfs.stat(stranger) else f"there is no process {stranger}"
            raise Failure(f"{cause}, so nothing was done.", "`gpu` lists the processes that hold one.")
        for holder in survey.holders:
            if holder.bar and not may_end(holder, force=args.force, is_named=True):
                advice = next((each.reason.advice for each in survey.remarks if each.pid == holder.pid), "")
                advice = "Pass --force to end it anyway." if may_end(holder, force=True, is_named=True) else advice
                raise Failure(f"{holder.title} stays: {holder.bar.text}.", holder.bar.advice or advice)
        devices = [device for device in survey.devices if any(holder.is_on(device) for holder in survey.holders)]
        return taking.carry_out(survey, Plan(tuple(devices), survey.holders, True))
