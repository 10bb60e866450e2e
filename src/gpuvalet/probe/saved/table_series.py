"""Every sample in a log of appended tables or XML documents."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from gpuvalet.model.errors import BadInput
from gpuvalet.model.series import READINGS, Series
from gpuvalet.probe.saved import converters
from gpuvalet.probe.saved.readings import QUANTITIES, plain_text
from gpuvalet.probe.saved.remarks import CUT_OFF, NO_ROW, TORN, Remarks
from gpuvalet.probe.saved.table import BANNER, BORDER, GPU_ROW, cards_in, from_left_edge
from gpuvalet.probe.saved.times import find_time
from gpuvalet.probe.saved.xml_document import parse_document
from gpuvalet.probe.saved.xml_log import CLOSING, OPENING
from gpuvalet.probe.text_stream import HOLE

_MOST_DOCUMENT_CHARS = 8 << 20
_FIELDS = ("memory_total_mib", *READINGS)

Sampled = tuple[int, str | None, str | None, float | None, Sequence[Any]]  # index, UUID, name, time, then _FIELDS


def table_series(blocks: Iterable[str], remarks: Remarks) -> Iterator[Series]:
    """A GPU's readings are in the line below its name, so no other line of a table needs parsing."""
    values = [converters.Readings(QUANTITIES[field], "", ".") for field in _FIELDS]
    number, time, above, named = 0, None, None, ""
    for text in blocks:
        samples: list[Sampled] = []
        for number, line in enumerate(text.removesuffix("\n").split("\n"), number + 1):  # noqa: B020
            if HOLE in line:
                remarks.skip(number, TORN, line)
                line, named, time = line.rpartition(HOLE)[2], "", None
            if named:
                cards = cards_in(from_left_edge([named, line]))[0]
                index, texts = next(iter(cards.items()), (0, {}))
                named = ""
                if "utilization_pct" in texts:
                    readings = [each[texts.get(field, "")] for each, field in zip(values, _FIELDS, strict=True)]
                    samples.append((index, None, plain_text(texts["name"]), time, readings))
                    continue
                remarks.skip(number, CUT_OFF, line)
                above = find_time(line)
            elif line.rstrip().endswith("|"):
                if ":" in line and GPU_ROW.search(line):
                    named = line
                elif "SMI" in line and BANNER.search(line):
                    time, above = above, None
            elif line.strip() and not (line[0] == "+" or BORDER.search(line)):
                moment = find_time(line)
                above = moment or above
                if "|" in line or not (moment or line.strip() in (">", "```")):
                    remarks.skip(number, CUT_OFF if "|" in line else NO_ROW, line)
        yield from _series(samples)


def xml_series(blocks: Iterable[str], remarks: Remarks) -> Iterator[Series]:
    line, rest = 1, ""
    for text in blocks:
        *documents, rest = CLOSING.split(rest + text)
        samples: list[Sampled] = []
        for document in documents:
            openings = [match.start() for match in OPENING.finditer(document)]
            try:
                if len(openings) != 1:
                    remarks.skip(line, CUT_OFF, "")
                sample = parse_document(f"{document[openings[-1] :]}</nvidia_smi_log>") if openings else None
            except BadInput:
                sample = None
                remarks.skip(line, "begins a damaged XML document", "")
            for gpu in sample.gpus if sample else ():
                readings = [getattr(gpu, field) for field in _FIELDS]
                samples.append((gpu.index, gpu.uuid, gpu.name, sample.time if sample else None, readings))
            line += document.count("\n")
        if len(rest) > _MOST_DOCUMENT_CHARS:
            remarks.skip(line, "begins no XML document that ends", "")
            line, rest = line + rest.count("\n"), ""
        yield from _series(samples)
    if OPENING.search(rest):
        remarks.skip(line + 1, "begins an XML document that is cut off", "")


def _series(samples: Iterable[Sampled]) -> Iterator[Series]:
    rows = defaultdict(list)
    for index, uuid, name, time, readings in samples:
        rows[index, uuid, name, time is not None].append((time, *readings))
    for (index, uuid, name, is_dated), own in rows.items():
        times, totals, *columns = zip(*own, strict=True)
        total = next(filter(None, totals), None)
        yield Series(index, uuid, name, total and round(total), times if is_dated else None, is_dated, *columns)
