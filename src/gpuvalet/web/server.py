"""Listen, and serve until a signal comes."""

import asyncio
import errno
import os
import signal
import socket
from collections.abc import Callable

import uvicorn

from gpuvalet.model.errors import BadInput, Failure
from gpuvalet.web.app import make_app
from gpuvalet.web.feed import PATIENCE_S, Feed, Reader
from gpuvalet.web.hosts import is_loopback, local_only

_ADVICE = {
    errno.EADDRINUSE: "Is `gpu web` running already? Choose another with --port; --port 0 picks a free one.",
    errno.EACCES: "Ports below 1024 are root's. Choose another with --port.",
    errno.EADDRNOTAVAIL: "Give --bind an address of this machine, or 0.0.0.0 for all of them.",
}


def listen(host: str, port: int) -> socket.socket:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise BadInput(f"--bind: {host!r} is not an address.", _ADVICE[errno.EADDRNOTAVAIL]) from None
    family, *_, address = min(found, key=lambda each: each[0] != socket.AF_INET)
    try:
        return socket.create_server(address, family=family)
    except OSError as error:
        number = error.errno or 0
        cause = "it is in use" if number == errno.EADDRINUSE else os.strerror(number).lower()
        raise Failure(f"cannot listen on port {port} of {host}: {cause}.", _ADVICE.get(number, "")) from None


def is_public(listener: socket.socket) -> bool:
    return not is_loopback(listener.getsockname()[0])


def url_of(listener: socket.socket) -> str:
    address, port = listener.getsockname()[:2]
    host = socket.gethostname() if address in ("0.0.0.0", "::") else f"[{address}]" if ":" in address else address
    return f"http://{host}:{port}/"


def serve(listener: socket.socket, bound_as: str, announce: Callable[[], None]) -> None:
    """`announce` is called once a signal would end it cleanly."""
    reader = Reader()
    app = make_app(Feed(reader.look))
    config = uvicorn.Config(
        app if is_public(listener) else local_only(app, bound_as),
        # Named, so that it behaves alike whatever else is installed.
        http="h11",
        ws="none",
        lifespan="off",
        log_level="error",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_graceful_shutdown=int(PATIENCE_S) + 1,
    )
    server = uvicorn.Server(config)

    def leave(*_: object) -> None:
        server.should_exit = True

    async def run() -> None:
        try:
            await server.serve([listener])
        finally:
            await reader.close()

    # Uvicorn has its own handlers while it serves, and then raises the signal again for these.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, leave)
    announce()
    asyncio.run(run())
