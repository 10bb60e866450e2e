"""Every sample in a file of nvidia-smi's output, whichever format it has."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import chain

from gpuvalet.model.errors import BadInput
from gpuvalet.model.series import Series
from gpuvalet.probe.saved.csv_series import csv_series
from gpuvalet.probe.saved.headerless import NAME_THEM
from gpuvalet.probe.saved.lookalikes import refusal
from gpuvalet.probe.saved.remarks import Remarks
from gpuvalet.probe.saved.table import GPU_ROW
from gpuvalet.probe.saved.table_series import table_series, xml_series
from gpuvalet.probe.saved.xml_log import has_xml
from gpuvalet.probe.text_file import open_bytes, size_of
from gpuvalet.probe.text_stream import TextStream

_EXPECTED = "Expected a log of nvidia-smi: CSV (--query-gpu=... --format=csv), tables, dmon's output or XML."


def read_log(
    path: str, columns: str | None, remarks: Remarks, on_progress: Callable[[float | None], None]
) -> Iterator[Series]:
    """`-` is standard input. `on_progress` gets the share that is read, where the size is known."""
    with open_bytes(path, _EXPECTED) as (stream, raw):
        size, text = size_of(raw), TextStream(stream)

        def read_blocks() -> Iterator[str]:
            for block in text:
                yield block
                on_progress(min(raw.tell() / size, 1) if size else None)

        blocks = read_blocks()
        head = next(blocks, "")
        has_samples = False
        for series in _reader(head, columns, remarks)(chain([head], blocks)):
            has_samples = True
            yield series
        if not has_samples:
            first = remarks.first_skipped()
            raise BadInput(
                f"it has no sample that can be read{f'; {first}' if first else ''}.", NAME_THEM * bool(columns)
            )
        if text.is_damaged:
            remarks.note("The gzip data is cut off; this is what came before.")


def _reader(head: str, columns: str | None, remarks: Remarks) -> Callable[[Iterator[str]], Iterator[Series]]:
    if not head.strip():
        raise BadInput("it is empty.")
    in_tables, in_xml = len(GPU_ROW.findall(head)), head.count("<gpu ") * has_xml(head)
    # A job's log may begin with a table and go on as CSV, so the form with more samples is the log's.
    if (in_tables or in_xml) and _csv_samples(head, columns) <= max(in_tables, in_xml):
        read = xml_series if in_xml >= in_tables else table_series
        return lambda blocks: read(blocks, remarks)
    try:
        reader = csv_series(head, columns, remarks)
    except BadInput:
        if "no header" in (other := refusal(head)).cause or "not nvidia-smi's" in other.cause or "error" in other.cause:
            raise
        raise other from None
    if reader is None:
        error = refusal(head)
        raise BadInput(error.cause, NAME_THEM) if "no header" in error.cause else error
    return reader.read


def _csv_samples(head: str, columns: str | None) -> int:
    try:
        reader = csv_series(head, columns, Remarks())
        return sum(map(len, reader.read([head]))) if reader else 0
    except BadInput:
        return 0
