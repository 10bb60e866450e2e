"""The last sample in a file of nvidia-smi's output, whichever format it has."""

from __future__ import annotations

from dataclasses import replace

from gpuvalet.model.errors import BadInput
from gpuvalet.model.snapshot import Snapshot
from gpuvalet.probe.saved.csv_log import has_csv, last_csv_sample
from gpuvalet.probe.saved.lookalikes import refusal
from gpuvalet.probe.saved.sample import Sample
from gpuvalet.probe.saved.table_log import has_table, last_table
from gpuvalet.probe.saved.xml_log import has_xml, last_document
from gpuvalet.probe.text_file import TextFile, open_text

WINDOW_MIB = 8  # how much of either end of a file is read, and so the most that one sample may take

_EXPECTED = "Expected nvidia-smi's table, its XML (-q -x), its CSV (--query-gpu=... --format=csv) or dmon's output."


def read_saved(path: str) -> tuple[Snapshot, list[str]]:
    """The snapshot, and notes on what was guessed or skipped. `-` is standard input."""
    with open_text(path, WINDOW_MIB, _EXPECTED) as file:
        sample = _last_sample(file)
    return Snapshot(gpus=sample.gpus, time=sample.time, driver=sample.driver, source="file"), list(sample.notes)


def _last_sample(file: TextFile) -> Sample:
    head = file.head
    # A pipe may never end, so it has to show its format before the rest is waited for.
    if not (file.is_whole or file.can_seek or has_xml(head) or has_table(head) or has_csv(head)):
        raise refusal(head)
    tail = file.read_tail()
    if has_xml(tail):
        return last_document(tail)
    if has_table(tail):
        return last_table(tail)
    if has_csv(head) or (not file.is_whole and has_csv(tail)):
        return last_csv_sample(head, tail)
    if has_xml(head):
        raise BadInput(f"no XML document begins in its last {WINDOW_MIB} MiB.", "Give only nvidia-smi's output.")
    if has_table(head):  # a job's log that begins with a look at the GPUs
        sample = last_table(head)
        note = f"no table is in the last {WINDOW_MIB} MiB; this one is from the first, and the middle was not read."
        return replace(sample, notes=(note, *sample.notes))
    raise refusal(head)
