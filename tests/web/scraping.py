"""Start `gpu web` on a free loopback port, and read it."""

import contextlib
import http.client
from urllib.parse import urlsplit

from prometheus_client.parser import text_string_to_metric_families

from tests.machine import PATIENCE_S


class Scrape:
    def __init__(self, text):
        self.text = text
        self.samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]

    def named(self, name, /, **labels):
        found = [each for each in self.samples if each.name == f"gpuvalet_{name}"]
        return [each for each in found if labels.items() <= each.labels.items()]

    def value(self, name, /, **labels):
        """None when there is no such sample."""
        found = self.named(name, **labels)
        assert len(found) <= 1, found
        return found[0].value if found else None

    def by(self, label, name):
        return {each.labels[label]: each.value for each in self.named(name)}

    def state(self, kind, **labels):
        (current,) = (each for each in self.named(f"{kind}_state", **labels) if each.value)
        return current.labels["state"]


class Web:
    def __init__(self, machine, **options):
        self.process = machine.start("web", "--port", 0, **options)
        self.url = self.process.stdout.readline().strip()
        assert self.url.startswith("http://127.0.0.1:"), self.url or self.process.stderr.read()
        self.port = urlsplit(self.url).port

    def get(self, path, **headers):
        return get(self.port, path, **headers)

    def scrape(self):
        status, text = self.get("/metrics")
        assert status == 200, text
        return Scrape(text)


def get(port, path, **headers):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE_S)) as connection:
        connection.request("GET", path, headers=headers)
        response = connection.getresponse()
        return response.status, response.read().decode()
