import re
from collections.abc import Iterable

from gpuvalet.model.errors import BadInput

MAX_HOSTS = 128


def checked_host(name: str) -> str:
    """A destination as ssh takes it. It must not read as an option, nor mean anything to a ProxyCommand's shell."""
    if not re.fullmatch(r"[\w\[][\w.@:/\[\]%+-]{0,254}", name, re.ASCII):
        raise BadInput(f"{name[:80]!r} is not a host.", "Write it as for ssh: NAME, USER@NAME or ssh://NAME:PORT.")
    return name


def checked_hosts(names: Iterable[str]) -> tuple[str, ...]:
    hosts = tuple(dict.fromkeys(map(checked_host, names)))
    if len(hosts) > MAX_HOSTS:
        raise BadInput(f"{len(hosts)} hosts are over the limit of {MAX_HOSTS}.")
    return hosts
