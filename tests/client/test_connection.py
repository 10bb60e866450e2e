import contextlib
import socket
import threading

import pytest

from gpuvalet import __version__
from gpuvalet.client.connection import ask
from gpuvalet.daemon import wire
from gpuvalet.model.errors import Failure
from gpuvalet.settings.home import Home


@pytest.mark.parametrize(("version", "said"), [("0.0.1", "It is gpuvalet 0.0.1"), (__version__, "internal error")])
def test_a_failure_of_a_daemon_of_another_version_is_put_down_to_that(tmp_path, monkeypatch, version, said):
    monkeypatch.setenv("GPUVALET_HOME", str(tmp_path))
    replies = {"error": wire.INTERNAL_ERROR, "advice": "", "exit_code": 1}, {"version": version, "mode": "personal"}

    def serve():
        for reply in replies:
            with contextlib.closing(listener.accept()[0]) as client:
                client.recv(4096)
                client.sendall(wire.encode(reply))

    with socket.socket(socket.AF_UNIX) as listener:
        wire.at_address(Home().socket, listener.bind)
        listener.listen()
        threading.Thread(target=serve, daemon=True).start()
        with pytest.raises(Failure, match=said):
            ask(Home(), {"op": "holders"})
