"""What to tell the user about how a log was read."""

from __future__ import annotations

from gpuvalet.model.text import printable
from gpuvalet.model.units import plural
from gpuvalet.probe.text_file import quoted
from gpuvalet.probe.text_stream import HOLE

CUT_OFF, TORN, NO_ROW = "is cut off", "was torn by a crash", "is not a sample"
BAD_CELL, NO_GPU = "has a value or a time that cannot be read", "cannot be told to be of any one GPU"

_MOST_NOTES = 20


class Remarks:
    def __init__(self) -> None:
        self.skipped_lines = 0
        self._first: tuple[int, str, str] | None = None
        self._notes: dict[str, None] = {}

    def skip(self, line: int, cause: str, text: str) -> None:
        self.skipped_lines += 1
        if self._first is None or line < self._first[0]:
            self._first = line, cause, text[:200]

    def note(self, sentence: str) -> None:
        if len(self._notes) < _MOST_NOTES:
            self._notes[sentence] = None

    def first_skipped(self) -> str:
        if self._first is None:
            return ""
        line, cause, text = self._first
        shown = printable(text.replace(HOLE, " ").strip())
        return f"line {line} {cause}{f': {quoted(shown)}' if shown else ''}"

    def notes(self) -> list[str]:
        if not self.skipped_lines:
            return list(self._notes)
        return [*self._notes, f"Skipped {plural(self.skipped_lines, 'line')}; {self.first_skipped()}."]
