"""The arguments that `claim` and `submit` share. They are written, and checked, as the command's options are."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from gpuvalet.api.errors import Error

Priority = Literal["low", "normal", "high"]


def joined(names: Sequence[int | str] | str) -> str:
    if isinstance(names, str):
        return names
    if not isinstance(names, Sequence):
        raise Error(f"give a list, like [{names!r}].")
    return ",".join(map(str, names))
