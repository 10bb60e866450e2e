import argparse

from gpuvalet.cli.job_options import add_targets
from gpuvalet.cli.terminal import say
from gpuvalet.model.units import plural


def configure(parser: argparse.ArgumentParser) -> None:
    parser.description = "Keep queued jobs from starting, until `gpu release`."
    parser.epilog = "example:\n  gpu hold g12"
    add_targets(parser)


def run(args: argparse.Namespace) -> int:
    from gpuvalet.daemon.client import ask
    from gpuvalet.settings.home import Home

    say(f"held {plural(ask(Home(), {'op': 'hold', 'targets': args.targets})['changed'], 'job')}")
    return 0
