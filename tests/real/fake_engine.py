"""A stand-in for Docker's socket, for what a real engine cannot do without a GPU."""

import contextlib
import json
import socketserver
import threading


def answers_for(*inspected):
    """What an engine would answer if these containers, as `docker inspect` shows them, were running."""
    listing = [{"Id": each["Id"], "Names": [each["Name"]]} for each in inspected]
    return {"/containers/json": listing} | {f"/containers/{each['Id']}/json": each for each in inspected}


@contextlib.contextmanager
def fake_engine(path, answers):
    """Yields the value for DOCKER_HOST. An answer is a document, or a function that writes the whole response."""

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            resource = self.rfile.readline().split()[1].decode()
            while self.rfile.readline().strip():
                pass
            answer = answers.get(resource, {"message": "page not found"})
            with contextlib.suppress(OSError):
                if callable(answer):
                    answer(self.wfile)
                else:
                    status = "200 OK" if resource in answers else "404 Not Found"
                    self.wfile.write(f"HTTP/1.0 {status}\r\n\r\n{json.dumps(answer)}".encode())

    with socketserver.UnixStreamServer(str(path), Handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield f"unix://{path}"
        finally:
            server.shutdown()
            thread.join()
