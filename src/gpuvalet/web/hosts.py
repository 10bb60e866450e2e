"""Refuse requests for a foreign host.

Any page in a browser can point its own name at 127.0.0.1 and then read what is served there (DNS rebinding).
"""

import ipaddress
import re

from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([^:\[\]]+))(?::[0-9]*)?")
_REFUSAL = "This server answers only as localhost. To reach it by another name, see --bind in `gpu web --help`.\n"


def is_loopback(address: str) -> bool:
    try:
        parsed = ipaddress.ip_address(address)
    except ValueError:
        return False
    return (getattr(parsed, "ipv4_mapped", None) or parsed).is_loopback


def is_local(header: str, bound_as: str) -> bool:
    """Any port will do, since a tunnel has its own."""
    found = _HOST.fullmatch(header.lower())
    name = (found[1] or found[2]) if found else None
    return name is not None and (name in ("localhost", bound_as.lower()) or is_loopback(name))


def local_only(app: ASGIApp, bound_as: str) -> ASGIApp:
    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        is_welcome = scope["type"] == "lifespan" or is_local(Headers(scope=scope).get("host", ""), bound_as)
        await (app if is_welcome else PlainTextResponse(_REFUSAL, 403))(scope, receive, send)

    return guarded
