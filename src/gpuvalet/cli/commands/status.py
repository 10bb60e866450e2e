from __future__ import annotations

import argparse
import time

from gpuvalet.cli.arguments import checked
from gpuvalet.cli.terminal import say
from gpuvalet.model.errors import BadInput, Failure
from gpuvalet.model.units import parse_duration, parse_gpu_ids
from gpuvalet.probe.sampler import TIMEOUT_S, Sampler
from gpuvalet.settings.home import Home


def configure(parser: argparse.ArgumentParser) -> None:
    parser.description = "Show each GPU, and who runs what on it."
    parser.epilog = """examples:
  gpu --watch                      keep it up to date
  gpu --user $USER --gpu-ids 0,1   my processes on two GPUs
  gpu --json                       for scripts
  ssh box nvidia-smi | gpu --from -"""
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_const", const="json", dest="format", help="print JSON")
    form.add_argument(
        "--format", choices=("text", "json", "csv", "gpustat"), metavar="F", help="csv, or gpustat's JSON"
    )
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--from", dest="file", metavar="FILE", help="show saved nvidia-smi output (- is stdin)")
    source.add_argument(
        "--watch", nargs="?", const=2.0, type=checked(_seconds), metavar="S", help="repeat every S seconds (2)"
    )
    parser.add_argument("--user", metavar="U", help="only this user's processes")
    parser.add_argument("--gpu-ids", type=checked(parse_gpu_ids), default=(), metavar="0,1", help="only these GPUs")
    parser.add_argument("-a", "--all", action="store_true", help="list every process, however many")
    parser.add_argument(
        "--timeout", type=checked(_seconds), default=TIMEOUT_S, metavar="S", help="wait longer for a slow driver"
    )


def run(args: argparse.Namespace) -> int:
    if args.file is not None:
        return _show_file(args)
    home = Home()
    sampler = Sampler(home.simulation, ["fan_and_codecs"] if args.format == "gpustat" else [], args.timeout)
    try:
        return _show_machine(args, home, sampler)
    finally:
        sampler.close()


def _show_machine(args: argparse.Namespace, home: Home, sampler: Sampler) -> int:
    sampler.ask()  # first of all, so that the imports below overlap with the driver's work

    from gpuvalet.cli.views.display import Display
    from gpuvalet.daemon.overview import read_overview

    with Display(args.format, watching=args.watch is not None, fold=not args.all) as display:
        is_first = True
        while True:
            began = time.monotonic()
            overview = read_overview(home, with_notices=args.format in (None, "text") and args.watch is None)
            for notice in overview.notices:
                say(notice)
            snapshot = sampler.wait()
            problem = snapshot.failure
            if problem and (args.watch is None or (is_first and problem.code != "driver_timeout")):
                raise Failure(problem.text, problem.advice)
            display.show(snapshot, overview, args.gpu_ids, args.user)
            if args.watch is None:
                return 0
            time.sleep(max(began + args.watch - time.monotonic(), 0))
            is_first = False
            sampler.ask()


def _show_file(args: argparse.Namespace) -> int:
    from gpuvalet.cli.views.display import Display
    from gpuvalet.model.overview import Overview
    from gpuvalet.probe.saved.reader import read_saved

    if args.user is not None:
        raise BadInput("--user cannot go with --from: nvidia-smi does not say who owns a process.")
    snapshot, notes = read_saved(args.file)
    for note in notes:
        say(note)
    with Display(args.format, watching=False, fold=not args.all) as display:
        display.show(snapshot, Overview(), args.gpu_ids, None)
    return 0


def _seconds(text: str) -> float:
    seconds = parse_duration(f"{text}s" if text[-1:].isdigit() and ":" not in text else text)
    if not 0.05 <= seconds <= 86400:
        raise BadInput(f"{text!r} is out of range.", "Give between 0.05 seconds and a day.")
    return seconds
