import argparse
import sys

from gpuvalet.cli.arguments import whole_number
from gpuvalet.cli.terminal import say, write
from gpuvalet.model.errors import Failure

PORT = 8742


def configure(parser: argparse.ArgumentParser) -> None:
    parser.description = "Serve metrics for Prometheus at /metrics, until Ctrl-C. It starts no daemon."
    parser.epilog = f"""examples:
  gpu web                   http://127.0.0.1:{PORT}/metrics
  gpu web --port 0          on any free port; it prints the URL
  gpu web --bind 0.0.0.0    for a Prometheus on another machine"""
    parser.add_argument(
        "--port", type=whole_number(0, 65535), default=PORT, metavar="N", help=f"the port ({PORT}); 0 picks one"
    )
    parser.add_argument("--bind", default="127.0.0.1", metavar="ADDR", help="the address to listen on (127.0.0.1)")


def run(args: argparse.Namespace) -> int:
    try:
        from gpuvalet.web import server
    except (ImportError, SyntaxError) as error:  # root's copy may run on an older Python than its libraries came for
        raise Failure(
            f"the web server's libraries do not load: {error}.",
            f"Install gpuvalet with Python {sys.version_info.major}.{sys.version_info.minor}, which runs this copy.",
        ) from None

    with server.listen(args.bind, args.port) as listener:
        if server.is_public(listener):
            say("whoever can reach this port can read the metrics; there is no password.")
        server.serve(listener, args.bind, lambda: write(f"{server.url_of(listener)}\n"))
    return 0
