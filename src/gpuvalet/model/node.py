from dataclasses import dataclass


@dataclass(frozen=True)
class Card:
    index: int
    name: str | None
    minor: int | None  # the N of /dev/nvidiaN
    uuid: str | None = None
    has_mig: bool = False


@dataclass(frozen=True)
class Node:
    """A machine, as Slurm has to be told of it."""

    name: str
    sockets: int
    cores: int  # a socket
    threads: int  # a core
    ram_mib: int
    cards: tuple[Card, ...]
