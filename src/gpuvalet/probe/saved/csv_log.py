"""Find the last sample in `--query-gpu` CSV or dmon output."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import islice

from gpuvalet.model.errors import BadInput
from gpuvalet.model.units import MAX_GPUS, plural
from gpuvalet.probe.delimited import MAX_LINE_CHARS, split_cells, split_rows
from gpuvalet.probe.saved.columns import Header, may_be_header, parse_header
from gpuvalet.probe.saved.grouping import last_rows
from gpuvalet.probe.saved.readings import unreachable_gpus
from gpuvalet.probe.saved.rows import Row, parse_row, sample_from
from gpuvalet.probe.saved.sample import Sample, in_order
from gpuvalet.probe.text_file import quoted

_LINES_SEARCHED = 100_000  # for a header, from either end
_HEADER_CHARS_TRIED = 200_000
_LINES_TO_FIRST_ROW = 20
_LINES_PARSED = 3 * MAX_GPUS  # enough to see that a sample has too many


def has_csv(text: str) -> bool:
    lines = _first_lines(text)
    return find_header(lines, range(len(lines))) is not None


def last_csv_sample(head: str, tail: str) -> Sample:
    """`head` begins the log and `tail` ends it; in a short one they are the same."""
    opening = _first_lines(head)
    lines = tail.rstrip().rsplit("\n", _LINES_SEARCHED)[-_LINES_SEARCHED:]
    first = find_header(opening, range(len(opening)))
    # Another query may have been appended, so the last header counts.
    last = find_header(lines, reversed(range(len(lines))))
    if not (found := last or first):
        raise BadInput("no line names its columns.")
    header = found[1]
    window = _below_other_headers(lines, last[0], header) if last else lines[-_LINES_PARSED:]
    rows, repeats, skipped = _read(window, header)
    if len(rows) > 1 and not tail.rstrip(" ").endswith("\n") and _ends_in_mid_cell(window, rows, header):
        skipped.append(rows.pop().line)
    if not rows:
        raise BadInput("its last lines are not rows that fit its header.", "Remove what follows nvidia-smi's output.")
    is_same_query = first is not None and first[1] == header
    earliest = _read(opening[first[0] : first[0] + MAX_GPUS + 2], header)[0] if first and is_same_query else rows
    numbered, notes = last_rows(rows, repeats, earliest)
    sample = sample_from(numbered)

    begins = min(row.line for row in numbered.values())
    after = max((row.line for row in rows if row.line < begins), default=-1)
    unreachable, errors = unreachable_gpus(window[after + 1 :], sample.gpus)
    if strays := [line for line in sorted(skipped) if line > begins and "device handle" not in window[line]]:
        notes.append(f"skipped {plural(len(strays), 'line')} cut off or not a row: {quoted(window[strays[-1]])}.")
    return replace(sample, gpus=in_order((*sample.gpus, *unreachable)), notes=(*notes, *errors, *sample.notes))


def _first_lines(text: str) -> list[str]:
    return text.split("\n", _LINES_SEARCHED)[:_LINES_SEARCHED]


def find_header(lines: Sequence[str], positions: Iterable[int]) -> tuple[int, Header] | None:
    """The first of `positions` that names columns and has a row of values below it."""
    chars_tried = 0
    for position in positions:
        if not may_be_header(lines[position]):
            continue
        if header := parse_header(lines[position]):
            below = lines[position + 1 : position + 1 + _LINES_TO_FIRST_ROW]
            if not _has_better_header(lines, position, header) and _read(below, header)[0]:
                return position, header
        chars_tried += len(lines[position]) + (5000 if header else 20)
        if chars_tried > _HEADER_CHARS_TRIED:
            break
    return None


def _has_better_header(lines: Sequence[str], position: int, header: Header) -> bool:
    """Whether this is a title or a row of group names, with the real header next."""
    for line in islice(filter(str.strip, lines[position + 1 : position + 4]), 1):
        following = parse_header(line) if may_be_header(line) else None
        return following is not None and len(following.columns) > len(header.columns)
    return False


def _below_other_headers(lines: Sequence[str], position: int, header: Header) -> Sequence[str]:
    """The last lines, as far back as they stand under `header` or a repeat of it."""
    start = position
    floor = max(len(lines) - _LINES_PARSED, 0)
    for above in range(position - 1, floor - 1, -1):
        if lines[above] == lines[position]:
            start = above
        elif position - above > 1000 or (may_be_header(lines[above]) and _is_other_header(lines[above], header)):
            break
    return lines[max(start, floor) :]


def _is_other_header(line: str, header: Header) -> bool:
    other = parse_header(line[:1000])
    return other is not None and other.is_distinct and other != header


def _read(lines: Sequence[str], header: Header) -> tuple[list[Row], list[int], list[int]]:
    """The rows of values; then the positions of repeated headers, and of whatever else is there."""
    rows, repeats, skipped = [], [], []
    for position, cells in split_rows(lines, header.separator):
        if tuple(cells) == header.cells:
            repeats.append(position)
        elif len(lines[position]) <= MAX_LINE_CHARS and (row := parse_row(position, cells, header)):
            rows.append(row)
        else:
            skipped.append(position)
    return rows, repeats, skipped


def _ends_in_mid_cell(lines: Sequence[str], rows: Sequence[Row], header: Header) -> bool:
    """Whether the very last cell lacks the decimals or the unit that all those above it end in."""
    if rows[-1].line != len(lines) - 1:
        return False
    *above, last = (split_cells(lines[row.line], header.separator)[-1] for row in rows[-20:])
    if not last:
        return all(above)
    *shapes, shape = (re.sub(r"\d", "0", cell.lstrip("0123456789")) for cell in (*above, last))
    return all(other.startswith(shape) and other != shape for other in shapes)
