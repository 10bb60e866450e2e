"""Tell which rows of a CSV log are different GPUs and which are later samples of the same."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

from gpuvalet.model.errors import BadInput
from gpuvalet.model.units import plural
from gpuvalet.probe.saved.readings import plain_text
from gpuvalet.probe.saved.rows import Row
from gpuvalet.probe.saved.sample import check_size
from gpuvalet.probe.saved.times import elapsed_s

MAX_GUESSED_GPUS = 16

_ROWS_COMPARED = 200
# One call of nvidia-smi stamps each GPU's row as it gets to it.
_USUAL_GAP_IN_A_SAMPLE_S = 0.05
_LONGEST_GAP_IN_A_SAMPLE_S = 0.5
ADD_INDEX = "Add index to the fields of --query-gpu."


def last_rows(rows: Sequence[Row], repeats: Sequence[int], first: Sequence[Row]) -> tuple[dict[int, Row], list[str]]:
    """The last sample's rows by GPU number, and notes on what was guessed.

    `rows` end the log and `first` begin it; `repeats` are the lines among `rows` where the header stands again.
    """
    for field in ("index", "bus_id", "uuid"):
        if all(_identity(row, field) is not None for row in rows[-_ROWS_COMPARED:]):
            return _by_identity([row for row in rows if _identity(row, field)], field, first)
    if len(rows) == 1:
        return {0: rows[0]}, []
    groups, sign = anonymous_samples(rows[-_ROWS_COMPARED:], repeats)
    notes = []
    if len(groups) > 1 and len(groups[-1]) < len(groups[-2]):
        groups.pop()
        notes.append("the last sample is cut off; this is the one before.")
    notes.append(f"no column says which GPU a row is; going by {sign}, this shows {plural(len(groups[-1]), 'GPU')}.")
    return dict(enumerate(groups[-1])), notes


def _identity(row: Row, field: str) -> str | None:
    if field == "index":
        return None if row.index is None else str(row.index)
    return plain_text(row.texts.get(field, "").upper())


def _by_identity(rows: Sequence[Row], field: str, first: Sequence[Row]) -> tuple[dict[int, Row], list[str]]:
    latest: dict[str | None, Row] = {}
    for row in reversed(rows):
        if latest.setdefault(_identity(row, field), row) is not row:
            break
    check_size(len(latest))
    known = list(dict.fromkeys(_identity(row, field) for row in (*first, *rows)))
    if field == "bus_id":  # the order in which nvidia-smi numbers GPUs
        known.sort(key=str)
    numbers = {name: position for position, name in enumerate(known)}
    numbered = {numbers[name] if row.index is None else row.index: row for name, row in reversed(latest.items())}
    notes = []
    if field != "index" and len(known) > 1:
        notes.append(
            f"there is no index column; the GPUs are numbered by {'bus ID' if field == 'bus_id' else 'order'}."
        )
    if len(known) > len(latest):
        notes.append(f"the last sample lacks {plural(len(known) - len(latest), 'GPU')} that earlier rows have.")
    elif len(rows) > len(latest) and _identity(rows[-1], field) != _last_of_a_round(first, field):
        notes.append("the last sample is cut off; some GPUs' rows are from the one before.")
    return numbered, notes


def _last_of_a_round(rows: Sequence[Row], field: str) -> str | None:
    return next(reversed(dict.fromkeys(_identity(row, field) for row in rows)), None)


def anonymous_samples(rows: Sequence[Row], repeats: Sequence[int]) -> tuple[list[list[Row]], str]:
    times = [moment for row in rows if (moment := elapsed_s(row.texts.get("time", ""))) is not None]
    gaps = [abs(later - earlier) for earlier, later in pairwise(times)] if len(times) == len(rows) else []
    breaks = [any(one.line < line < other.line for line in repeats) for one, other in pairwise(rows)]
    # Logs that were appended to each other repeat the header too, with many samples below each.
    is_brief = all(is_break or gap <= _LONGEST_GAP_IN_A_SAMPLE_S for gap, is_break in zip(gaps, breaks, strict=False))
    if any(breaks) and is_brief and _is_regular(groups := _split(rows, breaks)):
        return groups, "the repeated header"
    if gaps:
        return _by_time(rows, gaps), "the times"
    if len(rows) > MAX_GUESSED_GPUS or any(breaks):
        raise BadInput("nothing says whether its rows are different GPUs or samples over time.", ADD_INDEX)
    return [list(rows)], "the count of rows"


def _by_time(rows: Sequence[Row], gaps: Sequence[float]) -> list[list[Row]]:
    # The gaps within samples must be clearly shorter than those between, and must give samples of one size.
    for short, long in pairwise(sorted(set(gaps))):
        is_clear = short <= _LONGEST_GAP_IN_A_SAMPLE_S and long >= max(2 * short, 0.02)
        if is_clear and _is_regular(groups := _split(rows, [gap > short for gap in gaps])):
            return groups
    kinds = {(row.texts.get("name"), row.texts.get("memory_total_mib")) for row in rows}
    longest = _USUAL_GAP_IN_A_SAMPLE_S if len(kinds) == 1 else _LONGEST_GAP_IN_A_SAMPLE_S
    if len(rows) <= MAX_GUESSED_GPUS and max(gaps) < longest:
        return [list(rows)]
    if len(kinds) > 1 or sum(gap < 0.005 for gap in gaps) > len(gaps) / 5:
        raise BadInput("its times do not tell which rows are different GPUs and which are later samples.", ADD_INDEX)
    return [[row] for row in rows]


def _split(rows: Sequence[Row], breaks: Sequence[bool]) -> list[list[Row]]:
    groups = [[rows[0]]]
    for row, is_break in zip(rows[1:], breaks, strict=True):
        if is_break:
            groups.append([])
        groups[-1].append(row)
    return groups


def _is_regular(groups: Sequence[Sequence[Row]]) -> bool:
    """Of one size, but for the first and the last, which may be cut."""
    size = max(map(len, groups))
    return size <= MAX_GUESSED_GPUS and all(len(group) == size for group in groups[1:-1] or groups[:1])
