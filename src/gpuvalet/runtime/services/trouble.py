"""What goes wrong with a manager, as a clause that is safe to store and show."""

import shlex
from collections.abc import Sequence

from gpuvalet.model.secrets import mask
from gpuvalet.model.text import cut, printable


class Trouble(Exception):
    pass


def quoted(argv: Sequence[str]) -> str:
    return f"`{cut(printable(shlex.join(mask(argv))), 100)}`"


def last_line(output: str) -> str:
    # The docker client ends with a line that says nothing of the cause.
    padding = ("Error: failed to start containers", "failed to start containers", "See '", "Run 'docker", "See system")
    lines = [line.strip() for line in output.splitlines() if line.strip() and not line.startswith(padding)]
    return cut(printable(mask(lines[-1:])[0]), 240).rstrip(".") if lines else ""


def failed(argv: Sequence[str], code: int, output: str) -> Trouble:
    how = f"was ended by signal {-code}" if code < 0 else f"failed with exit code {code}"
    said = last_line(output)
    return Trouble(f"{quoted(argv)} {how}{f': {said}' if said else ''}")
