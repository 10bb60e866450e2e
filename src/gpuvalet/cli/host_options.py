"""The options that name other machines."""

from __future__ import annotations

import argparse


def add_host_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--host", action="append", dest="hosts", default=[], metavar="H", help="a machine, as for ssh; repeat for more"
    )
    parser.add_argument("--all-hosts", action="store_true", help="every machine in the configuration's `hosts`")
