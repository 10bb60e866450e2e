"""The names that the server answers to.

Any page in a browser can point its own name at 127.0.0.1 and then read what is served there (DNS rebinding).
"""

import ipaddress
import re
import socket
from dataclasses import dataclass
from urllib.parse import urlsplit

from gpuvalet.model.errors import BadInput

_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([^:\[\]]+))(?::[0-9]*)?")
_URL = re.compile(r"https?://(?:[\w.-]+|\[[0-9a-f:.]+\])(?::\d{1,5})?(?:/[\w.~-]+)*/?", re.ASCII | re.IGNORECASE)


@dataclass(frozen=True)
class Site:
    bound_as: str = "127.0.0.1"
    is_public: bool = False  # it listens beyond loopback
    url: str | None = None  # at which a reverse proxy serves it

    @property
    def prefix(self) -> str:
        return urlsplit(self.url or "").path.rstrip("/")

    def answers_to(self, header: str) -> bool:
        """Any port will do, since a tunnel has its own. A bare address is no name that a page could rebind."""
        found = _HOST.fullmatch(header.lower())
        if not found:
            return False
        name = found[1] or found[2]
        if name in ("localhost", self.bound_as.lower(), urlsplit(self.url or "").hostname) or is_loopback(name):
            return True
        own = socket.gethostname().lower()
        return self.is_public and (_address(name) is not None or name in (own, own.partition(".")[0]))

    def is_own_origin(self, origin: str, host: str) -> bool:
        """The port counts: another user's server on the same host is another site."""
        public = "/".join((self.url or "").split("/")[:3]).lower()
        return bool(origin) and origin.lower() in (public, f"http://{host.lower()}", f"https://{host.lower()}")


def parse_url(text: str) -> str:
    if not _URL.fullmatch(text):
        raise BadInput(f"{text!r} is not the address of a page.", "Write it like https://lab.example.org/gpu/.")
    return text.rstrip("/") + "/"


def is_loopback(address: str) -> bool:
    parsed = _address(address)
    return parsed is not None and (getattr(parsed, "ipv4_mapped", None) or parsed).is_loopback


def _address(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(text)
    except ValueError:
        return None
