"""Usage over time, and erasing one person's part of it."""

from gpuvalet.daemon.requests.call import Call
from gpuvalet.daemon.server import Replies


def report(call: Call) -> Replies:
    raise NotImplementedError


def samples(call: Call) -> Replies:
    raise NotImplementedError


def erase(call: Call) -> Replies:
    raise NotImplementedError
