"""Parse the rows of `--query-gpu` CSV and dmon: each is one GPU at one moment."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gpuvalet.probe.delimited import find_decimal_mark, number_meanings
from gpuvalet.probe.saved.columns import Header
from gpuvalet.probe.saved.readings import QUANTITIES, cause_in, gpu_from, is_absent, plain_text, split_unit
from gpuvalet.probe.saved.sample import Sample, in_order
from gpuvalet.probe.saved.times import parse_time
from gpuvalet.probe.text_file import quoted

INDEX = re.compile(r"(?i)(?:gpu|cuda)?[ :_]?(\d{1,6})(?:[.,]0{1,2})?", re.ASCII)
_GPU_NAME = re.compile(r"(?i)\b(?:nvidia|geforce|tesla|quadro|titan|grid|rtx|gtx|[ahv]100)\b|^gpu-[0-9a-f]{8}")


@dataclass(frozen=True)
class Row:
    line: int  # its position among the lines that were read
    index: int | None
    texts: Mapping[str, str]  # by field


def parse_row(line: int, cells: Sequence[str], header: Header) -> Row | None:
    """None for what is not a row of values: a message, a total, a part of a line."""
    width = len(header.cells)
    if len(cells) < max(at + 1 for at, name in enumerate(header.cells) if name) or any(cells[width:]):
        return None
    texts = {}
    for field, columns in header.columns.items():
        column = next((each for each in columns if not is_absent(cells[each.position])), columns[0])
        text = cells[column.position]
        texts[field] = f"{text} {column.unit}" if field in QUANTITIES and text[-1:].isdigit() else text
    if "date" in texts:
        texts["time"] = " ".join(dict.fromkeys((texts.pop("date"), texts.get("time", "")))).strip()
    index = INDEX.fullmatch(texts.get("index", ""))
    has_time = "time" not in texts or re.search(r"\d", texts["time"])
    if ("index" in texts and not index) or not has_time or not _has_values(texts):
        return None
    if not header.is_distinct and not any(_GPU_NAME.search(texts.get(field, "")) for field in ("name", "uuid")):
        return None
    return Row(line, int(index[1]) if index else None, texts)


def sample_from(numbered: Mapping[int, Row]) -> Sample:
    """`numbered` has a row for each GPU number, in the file's order."""
    rows = list(numbered.values())
    mark = find_decimal_mark(split_unit(row.texts.get(field, ""))[0] for row in rows for field in QUANTITIES)
    gpus = [gpu_from(index, row.texts, mark) for index, row in numbered.items()]
    written = rows[-1].texts.get("time", "")
    moment = parse_time(written)
    notes = (f"the time {quoted(written)} does not tell the day for certain, and is left out.",)
    driver = next(filter(None, (plain_text(row.texts.get("driver", "")) for row in rows)), None)
    return Sample(in_order(gpus), moment, driver, notes if written and moment is None else ())


def _has_values(texts: Mapping[str, str]) -> bool:
    readings = [text for field, text in texts.items() if field in QUANTITIES and text]
    if not readings:
        return True
    return any(is_absent(text) or cause_in(text) or number_meanings(split_unit(text)[0]) for text in readings)
