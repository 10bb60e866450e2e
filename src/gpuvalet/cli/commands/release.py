import argparse

from gpuvalet.cli.job_options import add_targets
from gpuvalet.cli.terminal import say
from gpuvalet.model.units import plural


def configure(parser: argparse.ArgumentParser) -> None:
    parser.description = "Let held jobs start. They join the queue as if submitted now."
    parser.epilog = "example:\n  gpu release g12"
    add_targets(parser)


def run(args: argparse.Namespace) -> int:
    from gpuvalet.daemon.client import ask
    from gpuvalet.settings.home import Home

    changed = ask(Home(), {"op": "release", "targets": args.targets})["changed"]
    say(f"released {plural(changed, 'job')}" if changed else "none of them was held")
    return 0
