"""How a deed talks to the person who asked for it. A command and `gpu top` differ only in this."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Protocol

from gpuvalet.model.errors import Failure

NOTHING_DONE = "nothing was done."


class Dialogue(Protocol):
    columns: int

    def say(self, text: str) -> None:
        """A remark beside the result."""

    def show(self, lines: Sequence[str], document: Mapping[str, object] | None = None) -> None:
        """Printable lines. The last thing that is shown comes with its JSON, if it has any."""

    def ask(self, question: str, choices: str) -> str:
        """The person's answer. Raises Failure if there is nobody to ask."""


def confirm(dialogue: Dialogue, question: str) -> None:
    """Return only on a yes."""
    if dialogue.ask(question, "y/N").strip().lower() not in ("y", "yes"):
        raise Failure(NOTHING_DONE)
