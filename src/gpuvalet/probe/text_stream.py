"""Read all of a file or a pipe as text, a block of whole lines at a time."""

from __future__ import annotations

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator

from gpuvalet.model.errors import BadInput
from gpuvalet.probe.text_file import decode, encoding_of

BLOCK_BYTES = 1 << 19
HOLE = "\x1a"  # stands for the NUL bytes that a crash leaves, so that the text around them is not joined

_NULS = re.compile(rb"\0+")


class TextStream:
    """Every block ends with a line, and only the last may lack its \\n."""

    def __init__(self, stream: io.BufferedIOBase) -> None:
        self._stream = stream
        self.is_damaged = False

    def __iter__(self) -> Iterator[str]:
        rest = b""
        for chunk in self._as_utf8():
            data = rest + (_NULS.sub(HOLE.encode(), chunk) if b"\0" in chunk else chunk)
            end = (data.rfind(b"\n") + 1) or (data.rfind(b"\r", 0, -1) + 1)
            rest = data[end:] if len(data) - end <= BLOCK_BYTES else data[end : end + 100] + HOLE.encode()
            if end:
                yield decode(data[:end], "utf-8")
        if rest:
            yield decode(rest, "utf-8")

    def _as_utf8(self) -> Iterator[bytes]:
        chunk = self._read()
        while chunk and not chunk.strip(b"\0"):  # a log that was rotated under its writer begins with a hole
            chunk = self._read()
        hole = (len(chunk) - len(chunk.lstrip(b"\0"))) // 4 * 4
        encoding = encoding_of(chunk[hole : hole + 4096])
        decoder = codecs.getincrementaldecoder(encoding)("replace")
        while chunk:
            yield chunk if encoding == "utf-8" else decoder.decode(chunk).encode()
            chunk = self._read()

    def _read(self) -> bytes:
        data = bytearray()
        try:
            while not self.is_damaged and len(data) < BLOCK_BYTES:
                if not (more := self._stream.read1(BLOCK_BYTES - len(data))):
                    break
                data += more
        except (gzip.BadGzipFile, zlib.error, EOFError) as error:
            if not isinstance(error, EOFError) and "Not a gzipped" not in str(error):  # what came out may be wrong
                raise BadInput("the gzip data is damaged.", "Unpack what is left with `zcat`.") from None
            self.is_damaged = True
        return bytes(data)
