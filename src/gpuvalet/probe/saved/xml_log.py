"""Find the last whole document in a log of `nvidia-smi -q -x`."""

from __future__ import annotations

import re
from collections import deque
from dataclasses import replace

from gpuvalet.model.errors import BadInput
from gpuvalet.probe.saved.sample import Sample
from gpuvalet.probe.saved.xml_document import parse_document

OPENING = re.compile(r"<(?:\w{1,20}:)?nvidia_smi_log[\s>/]")
CLOSING = re.compile(r"</(?:\w{1,20}:)?nvidia_smi_log\s{0,8}>")


def has_xml(text: str) -> bool:
    return OPENING.search(text) is not None


def last_document(text: str) -> Sample:
    for closing in deque(CLOSING.finditer(text), maxlen=1):
        for opening in deque(OPENING.finditer(text, 0, closing.start()), maxlen=1):
            sample = parse_document(text[opening.start() : closing.end()])
            if not OPENING.search(text, closing.end()):
                return sample
            return replace(sample, notes=("the last document is cut off; this is the one before.", *sample.notes))
    raise BadInput("its XML is cut off before </nvidia_smi_log>.", "Save all of `nvidia-smi -q -x`.")
