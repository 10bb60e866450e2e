import argparse

from gpuvalet.model.units import plural
from gpuvalet.views.terminal import say


def configure(parser: argparse.ArgumentParser) -> None:
    parser.description = "Let jobs start again after `gpu pause`."
    parser.epilog = "example:\n  gpu resume"


def run(args: argparse.Namespace) -> int:
    from gpuvalet.client.connection import ask
    from gpuvalet.settings.home import Home

    say(f"resumed, with {plural(ask(Home(), {'op': 'pause', 'paused': False})['queued'], 'job')} queued")
    return 0
