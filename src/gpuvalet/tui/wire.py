"""Messages between `gpu top` and its own children. Both ends are the same program, run by the same user."""

import os
import pickle
from typing import Any


def send(fd: int, message: object) -> None:
    """A reader that has gone is no reason to leave a deed half done."""
    data = pickle.dumps(message)
    rest = memoryview(len(data).to_bytes(4, "big") + data)
    try:
        while rest:
            rest = rest[os.write(fd, rest) :]
    except BrokenPipeError:
        pass


class Inbox:
    def __init__(self, fd: int) -> None:
        self.fd, self._received = fd, b""

    def take(self) -> list[Any]:
        """The messages that one read completes. Raises EOFError once the other end has gone."""
        chunk = os.read(self.fd, 1 << 18)
        if not chunk:
            raise EOFError
        self._received += chunk
        messages = []
        while len(self._received) >= (end := 4 + int.from_bytes(self._received[:4], "big")):
            messages.append(pickle.loads(self._received[4:end]))
            self._received = self._received[end:]
        return messages

    def next(self) -> Any:
        """For a child that is sent one message at a time."""
        while not (messages := self.take()):
            pass
        return messages[-1]
