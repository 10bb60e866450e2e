"""Drive errands as the daemon's loop does."""

import time
from types import SimpleNamespace

from gpuvalet.daemon.events import Events
from gpuvalet.daemon.services.errands import Errands
from tests.machine import PATIENCE_S


class Loop:
    def __init__(self, folder, shared=False):
        self.events = Events()
        self.errands = Errands(SimpleNamespace(folder=str(folder)), self.events, shared=shared)
        self.send = self.errands.send

    def until(self, condition):
        deadline = time.monotonic() + 2 * PATIENCE_S
        while not (value := condition()):
            assert time.monotonic() < deadline
            self.errands.tidy()
            self.events.wake_in(0.02)
            self.events.wait()
        return value

    def finish(self, errand):
        return self.until(lambda: errand.report)

    def do(self, verb, service, **options):
        return self.finish(self.send(verb, service, **options))
