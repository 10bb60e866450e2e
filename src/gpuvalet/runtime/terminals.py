"""Tell a person something on the terminals where they are logged in."""

import contextlib
import os

from gpuvalet.model.text import printable

_MOST_TERMINALS = 16


def tell(uid: int, text: str) -> None:
    """Never blocks: a terminal that is not being read is passed over."""
    line = f"\r\n\agpu: {printable(text)}\r\n".encode()
    told = 0
    for name in sorted(filter(str.isdigit, os.listdir("/dev/pts"))):
        with contextlib.suppress(OSError):
            if os.stat(f"/dev/pts/{name}").st_uid != uid or told >= _MOST_TERMINALS:
                continue
            terminal = os.open(f"/dev/pts/{name}", os.O_WRONLY | os.O_NONBLOCK | os.O_NOCTTY)
            try:
                if os.fstat(terminal).st_uid == uid:
                    os.write(terminal, line)
                    told += 1
            finally:
                os.close(terminal)
