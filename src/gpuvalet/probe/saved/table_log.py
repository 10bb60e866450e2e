"""Find the last whole table in a log."""

from __future__ import annotations

from collections import deque
from dataclasses import replace

from gpuvalet.model.errors import BadInput
from gpuvalet.probe.saved.sample import Sample
from gpuvalet.probe.saved.table import BANNER, BORDER, GPU_ROW, HEADINGS, parse_table

_TABLES_TRIED = 4
_MAX_LINES_ABOVE = 64
_MAX_LINES = 50_000


def has_table(text: str) -> bool:
    return any(start.search(text) for start in (BANNER, HEADINGS, GPU_ROW))


def last_table(text: str) -> Sample:
    starts = _table_starts(text)
    best = None
    for start, end in reversed(list(zip(starts, [*starts[1:], len(text)], strict=True))):
        sample = parse_table(text[start:end].split("\n", _MAX_LINES)[:_MAX_LINES])
        if best is None:
            best = sample
        elif sample.gpus and (sample.is_whole or len(sample.gpus) > len(best.gpus)):
            best = replace(sample, notes=("the last table is cut off; this is an earlier one.", *sample.notes))
        if best.gpus and best.is_whole:
            return best
    if best is None or not best.gpus:
        raise BadInput("its nvidia-smi table has no GPU row that can be read.", "Give all of it, with lines unbroken.")
    return replace(best, notes=(*best.notes, "the table is cut off before its process list ends."))


def _table_starts(text: str) -> list[int]:
    for mark in (BANNER, HEADINGS):
        if found := deque(mark.finditer(text), maxlen=_TABLES_TRIED):
            return [_start_of_lead(text, match.start()) for match in found]
    row = GPU_ROW.search(text)
    return [_start_of_lead(text, row.start())] if row else []


def _start_of_lead(text: str, position: int) -> int:
    """The time and any errors stand above a table's top border, and below the table before it."""
    start = text.rfind("\n", 0, position) + 1
    has_top_border = False
    for _ in range(_MAX_LINES_ABOVE):
        if start == 0:
            break
        above = text.rfind("\n", 0, start - 1) + 1
        line = text[above:start].rstrip()
        is_border = BORDER.search(line) is not None
        if line.endswith("|") or (is_border and has_top_border):
            break
        has_top_border = has_top_border or is_border or line[-1:].isdigit()
        start = above
    return start
