import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from gpuvalet.web.hosts import is_local
from tests.machine import PATIENCE_S, until
from tests.web.scraping import Web


def ends_cleanly(machine, web, number):
    os.killpg(web.process.pid, number)  # as a terminal does
    assert web.process.communicate(timeout=PATIENCE_S) == ("", "")
    assert web.process.returncode == 0
    until(lambda: not machine.own_pids(), "its children to end")


def test_it_serves_the_machine_and_starts_no_daemon(machine):
    machine.set(0, "temperature=66")
    machine.set(1, "fault.all=lost")
    web = Web(machine)
    with ThreadPoolExecutor(8) as pool:
        got, *_ = pool.map(lambda _: web.scrape(), range(8))
    assert got.by("gpu", "gpu_temperature_celsius") == {"0": 66}
    assert got.by("gpu", "gpu_readable") == {"0": 1, "1": 0}
    assert [got.value(name) for name in ("driver_up", "daemon_up", "queue_jobs_waiting")] == [1, 0, 0]
    assert "/metrics" in web.get("/")[1]
    assert web.get("/metrics", Host="rebound.example")[0] == 403
    assert f"port {web.port} of 127.0.0.1: it is in use" in machine.gpu("web", "--port", web.port, expect=1).stderr
    ends_cleanly(machine, web, signal.SIGINT)
    assert not list(machine.home.iterdir())


def test_a_missing_driver_is_an_answer(machine):
    machine.set("driver", "fault.init=not_loaded")
    web = Web(machine)
    assert web.scrape().value("driver_up") == 0
    ends_cleanly(machine, web, signal.SIGTERM)


def test_privacy_holds_when_root_serves_from_its_copy(make_shared, users):
    machine = make_shared('privacy = "users"\n', gpus=1)
    machine.occupy(0, "--mem", 1000, user=users[1])
    machine.submit("--", "true")
    got = Web(machine).scrape()
    assert got.by("user", "user_memory_bytes") == {"(private)": 1000 << 20}
    assert (got.value("daemon_up"), got.value("queue_jobs_waiting")) == (1, 1)
    assert got.value("queue_oldest_wait_seconds") is not None


def test_a_configuration_that_cannot_be_read_hides_the_users(machine):
    machine.configure('privacy = "nobody knows')
    machine.occupy(0, "--mem", 1000)
    assert Web(machine).scrape().by("user", "user_gpus") == {"(private)": 1}


@pytest.mark.parametrize("header", ["localhost", "LocalHost:9000", "127.0.0.1:80", "[::1]:8742", "hive:8742"])
def test_a_local_host_is_welcome(header):
    assert is_local(header, "hive")


@pytest.mark.parametrize("header", ["", "localhost.example", "127.0.0.1.example:80", "localhost:1@example", "[::2]"])
def test_a_foreign_host_is_not(header):
    assert not is_local(header, "hive")
