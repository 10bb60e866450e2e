"""Where the screen gets its data and has its deeds done. The screen knows no more of a machine than this."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

from gpuvalet.tui.look import Deed, Look, Said


class Talk(Protocol):
    def answer(self, text: str) -> None: ...

    def close(self) -> None:
        """An open question is answered no. What has been agreed to is carried through."""


class Source(Protocol):
    """No method may block. Each is called, and calls back, in the screen's event loop."""

    interval_s: float

    def watch(self, on_look: Callable[[Look], None]) -> None: ...

    def refresh(self) -> None: ...

    def begin(self, deed: Deed, on_said: Callable[[Said], None]) -> Talk: ...

    def close(self) -> None: ...
