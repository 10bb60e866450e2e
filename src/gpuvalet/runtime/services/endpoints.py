"""A service's `sleep`, `wake` and `ready` when they are URLs. No proxy is used, and no redirect followed."""

import base64
import http.client
import socket
from urllib.parse import unquote, urlsplit

from gpuvalet.runtime.services.trouble import Trouble, last_line, quoted


def call(method: str, url: str, timeout_s: float) -> None:
    """Raises Trouble unless it answers 2xx or, for tcp://, accepts a connection."""
    try:
        parts = urlsplit(url)
        if parts.scheme == "tcp":
            socket.create_connection((parts.hostname, parts.port or 0), timeout_s).close()
            return
        kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        connection = kind(parts.netloc.rpartition("@")[2], timeout=timeout_s)
        headers = {}
        if parts.username:
            login = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
            headers["Authorization"] = f"Basic {base64.b64encode(login.encode()).decode()}"
        try:
            connection.request(method, (parts.path or "/") + (f"?{parts.query}" if parts.query else ""), None, headers)
            status = connection.getresponse().status
        finally:
            connection.close()
    except (OSError, ValueError, http.client.HTTPException) as error:
        cause = getattr(error, "strerror", None) or str(error)
        raise Trouble(f"{quoted([url])} does not answer: {last_line(cause)}") from None
    if not 200 <= status < 300:
        raise Trouble(f"{quoted([url])} answers with status {status}")
