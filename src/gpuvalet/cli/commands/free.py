from __future__ import annotations

import argparse

from gpuvalet.cli.arguments import add_question_options, checked
from gpuvalet.model.errors import BadInput, Failure
from gpuvalet.model.units import format_memory, listed, parse_duration, parse_gpu_ids, parse_memory

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

    from gpuvalet.cli.taking import Taking
    from gpuvalet.model.holder import Survey
    from gpuvalet.model.snapshot import Gpu
    from gpuvalet.policy.freeing import Target


def configure(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Take GPU memory back with the least harm: stop services, then end orphans, then idle processes. "
        "It shows its plan and asks. With no GPU and no --mem, the plan is every orphan and idle process."
    )
    parser.epilog = """examples:
  gpu free 1                 all of GPU 1
  gpu free --mem 10G         10 GiB, on the GPU where that costs least
  gpu free 0 --for 2h        its services return after two hours
  gpu free --dry-run         what has been forgotten"""
    parser.add_argument("gpus", nargs="*", metavar="GPU", help="numbers or UUIDs")
    parser.add_argument("--mem", type=checked(parse_memory), metavar="SIZE", help="only until this much is free")
    add_taking_options(parser, "also end processes that work, or may")


def add_taking_options(parser: argparse.ArgumentParser, force_help: str) -> None:
    parser.add_argument(
        "--for", dest="for_s", type=checked(positive_time), metavar="T", help="bring stopped services back after T"
    )
    parser.add_argument("--force", action="store_true", help=force_help)
    add_question_options(parser)
    parser.add_argument("--json", action="store_true", help="print JSON")


def positive_time(text: str) -> float:
    seconds = parse_duration(text)
    if not 0 < seconds <= 3650 * 86400:
        raise BadInput(f"{text!r} is out of range.", "Give more than no time, and ten years at most.")
    return seconds


def run(args: argparse.Namespace) -> int:
    from contextlib import closing

    from gpuvalet.cli.taking import Taking

    names = parse_gpu_ids(",".join(args.gpus)) if args.gpus else ()
    with closing(Taking(args)) as taking:
        return _free(args, names, taking)


def _free(args: argparse.Namespace, names: Sequence[str], taking: Taking) -> int:
    from gpuvalet.cli.terminal import say
    from gpuvalet.policy import freeing

    if args.force and not names and not args.mem:
        raise BadInput("--force needs a GPU or --mem, or it would end everything.", "Write `gpu free 1 --force`.")
    survey, target = taking.look(), freeing.Target(*args.mem or ())
    devices = _named(survey, names) if names else survey.devices
    if names:
        plan = freeing.plan_for(survey, devices, target, force=args.force)
    elif args.mem:
        plans = freeing.plans_by_harm(survey, devices, target, force=args.force)
        plan = plans[0] if plans else freeing.Plan(tuple(devices), (), False)
    else:
        plan = freeing.forgotten(survey)
    if not plan.chosen:
        taking.show(survey, plan, is_final=True)
        if not plan.reaches:
            raise _refusal(survey, devices, target, needs_all=bool(names), force=args.force)
        say("nothing needs to be ended." if names or args.mem else "there is nothing that you could take back.")
        return 0

    def shortfall(after: Survey, now: Sequence[Gpu]) -> Failure | None:
        short = [device for device in now if not freeing.is_met(after, device, target)] if names or args.mem else []
        return _refusal(after, short, target, needs_all=True, force=args.force, was_tried=True) if short else None

    if not plan.reaches:
        say("this frees only part of what you asked for.")
    others = [each for each in freeing.candidates(survey, plan.devices, force=args.force) if each not in plan.chosen]
    return taking.carry_out(survey, plan, others, shortfall)


def _named(survey: Survey, names: Sequence[str]) -> list[Gpu]:
    """A card's number stands for all of its MIG instances."""
    found: dict[str, Gpu] = {}
    for name in names:
        matches = [each for each in survey.devices if each.is_called(name) or str(each.index) == name]
        if not matches:
            numbers = ", ".join(dict.fromkeys(str(device.index) for device in survey.devices))
            raise BadInput(f"there is no GPU {name}; there are {numbers}.")
        if len(matches) > 1 and not name.isdecimal():
            raise BadInput(f"{name} is the beginning of several UUIDs.", "Give more of it.")
        found |= {device.label: device for device in matches}
    if unknown := next((device for device in found.values() if device.failure), None):
        raise Failure(f"nothing is taken from {unknown.label}, whose state is unknown: {unknown.failure}.")
    return list(found.values())


def _refusal(
    survey: Survey, devices: Sequence[Gpu], target: Target, *, needs_all: bool, force: bool, was_tried: bool = False
) -> Failure:
    from gpuvalet.policy import freeing

    def reached(*, force: bool) -> list[Gpu]:
        return [device for device in devices if freeing.plan_for(survey, [device], target, force=force).reaches]

    short = list(devices) if was_tried else [device for device in devices if device not in reached(force=force)]
    where = listed(device.label for device in short) if needs_all and len(short) < 4 else "every GPU"
    amount = f"{target.memory_pct:g}%" if target.memory_pct else format_memory(target.memory_mib)
    if target == freeing.Target():
        cause = f"{where} {'is' if len(short) != 2 and len(short) != 3 else 'are'} still held."
    elif was_tried:
        cause = f"less than {amount} is free on {where}."
    else:
        cause = f"{amount} cannot be freed on {where if needs_all else 'any GPU'}, so nothing was done."
    forced = reached(force=True)
    would_help = not force and (len(forced) == len(devices) if needs_all else bool(forced))
    return Failure(cause, "--force would also end what is busy, or may be." if would_help else "")
