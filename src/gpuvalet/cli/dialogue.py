"""A deed's dialogue, on the command line."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping, Sequence

from gpuvalet.client import dialogue
from gpuvalet.model.errors import Failure
from gpuvalet.model.text import printable
from gpuvalet.views.terminal import Screen, say, write, write_json


class Terminal:
    def __init__(self, *, as_json: bool = False, is_unasked: bool = False) -> None:
        self._as_json, self._is_unasked, self.columns = as_json, is_unasked, Screen().columns

    def say(self, text: str) -> None:
        say(text)

    def show(self, lines: Sequence[str], document: Mapping[str, object] | None = None) -> None:
        text = "".join(f"{line}\n" for line in lines)
        if not self._as_json:
            write(text)
        elif document is not None:
            write_json(document)
        elif not self._is_unasked:
            os.write(2, text.encode(errors="backslashreplace"))

    def ask(self, question: str, choices: str) -> str:
        if not os.isatty(0):
            raise Failure("there is no terminal to ask on, so nothing was done.", "Pass --yes to go ahead.")
        os.write(2, f"{printable(question)} [{choices}] ".encode())
        return sys.stdin.readline()


def confirm(question: str) -> None:
    """Return only on a yes."""
    dialogue.confirm(Terminal(), question)
