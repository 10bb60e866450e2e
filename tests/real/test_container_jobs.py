"""`docker run` and `podman run` as a job's command."""

import json
import os
import signal

import pexpect
import pytest

from tests.machine import parent_of, until
from tests.real.components import SYSTEM_PYTHON, make_bare_root, processes_on
from tests.real.test_docker import docker, engine  # noqa: F401
from tests.real.test_services_podman import podman  # noqa: F401

pytestmark = pytest.mark.real


@pytest.fixture
def host(machine, docker):  # noqa: F811
    machine.env |= docker.env
    machine.configure('[defaults]\ngrace = "1s"\n')
    machine.docker = docker
    machine.containers = lambda: docker("ps", "--quiet").stdout.split()
    return machine


def in_container(machine, *options, image_options=()):
    mounts = ["-v", "/usr:/usr:ro", "-v", f"{machine.folder}:{machine.folder}", "-e", "NVML_RIG"]
    worker = [SYSTEM_PYTHON, *machine.train(*options)[1:]]
    return ["docker", "run", "--rm", "--network=none", "--pid=host", *mounts, *image_options, "bare", *worker]


def test_the_engine_is_asked_for_exactly_the_granted_gpu(host):
    """With no NVIDIA toolkit the container is made and cannot start, which is enough to see what it would get."""
    command = ["docker", "run", "--name", "asks", "--network=none", "--gpus", "all", "bare", "true"]
    host.gpu("run", "--gpu-ids", 1, "--", *command, expect=None)
    [made] = json.loads(host.docker("inspect", "asks").stdout)
    [asked] = made["HostConfig"]["DeviceRequests"]
    assert (asked["Count"], asked["DeviceIDs"]) == (0, [host.status()["gpus"][1]["uuid"]])
    assert not any(variable.startswith("CUDA_VISIBLE_DEVICES") for variable in made["Config"]["Env"])


def test_it_exits_as_the_container_did(host):
    done = host.gpu("run", "--", *in_container(host, "--seconds", 0, "--exit", 3), expect=3)
    assert "holds" in done.stdout
    assert "left behind" not in done.stderr


def test_its_processes_are_the_jobs_and_cancel_stops_it(host):
    job = host.submit("--gpu-ids", 1, "--", *in_container(host, "--ignore-term"))
    [process] = until(lambda: processes_on(host.status(), 1), "the worker")
    assert process["job"] == job
    host.gpu("cancel", job)
    assert host.containers() == []
    assert host.states() == ["free", "free"]
    assert host.job(job)["state"] == "cancelled"


def test_its_label_is_enough_to_know_it_by(host):
    command = in_container(host)
    command.insert(command.index("bare") + 1, "env")
    command.insert(command.index("bare") + 2, "--unset=GPUVALET_JOB_MARKER")
    job = host.submit("--gpu-ids", 0, "--", *command)
    assert until(lambda: processes_on(host.status()), "the worker")[0]["job"] == job


def test_a_time_limit_stops_it(host):
    host.gpu("run", "--time", "3s", "--", *in_container(host, "--ignore-term"), expect=137)
    assert host.containers() == []


@pytest.mark.parametrize("victim", ["client", "stand-in", "keeper"])
def test_it_does_not_outlive_a_job_whose_process_is_killed(host, victim):
    keeper = host.start("run", "--", *in_container(host, "--ignore-term"))
    assert "holds" in keeper.stdout.readline()
    [client] = [pid for pid in host.own_pids() if os.path.realpath(f"/proc/{pid}/exe").endswith("/docker")]
    os.kill({"client": client, "stand-in": parent_of(client), "keeper": keeper.pid}[victim], signal.SIGKILL)
    if victim == "keeper":
        assert host.job(1)["state"] == "running"
        host.gpu("cancel", 1)
    until(lambda: host.job(1)["ended"], "the job to end")
    until(lambda: not host.containers(), "the container to go", timeout=3)


@pytest.mark.parametrize("options", [(), ("-it",)])
def test_ctrl_c_reaches_it(host, options):
    argv = ["run", "--", *in_container(host, image_options=options)]
    terminal = pexpect.spawn(host.command, list(map(str, argv)), env=host.env, timeout=30)
    terminal.expect("holds")
    terminal.sendintr()
    terminal.expect(pexpect.EOF)
    terminal.close()
    assert terminal.exitstatus == 130
    assert host.containers() == []


def test_a_preempted_container_is_stopped_and_runs_again(host):
    job = host.submit("--preemptible", "--priority", "low", "--gpu-ids", 0, "--", *in_container(host, "--ignore-term"))
    host.starts(1)
    host.gpu("run", "--gpu-ids", 0, "--", *host.train("--mem", 24000, "--seconds", 0))
    host.starts(3)
    assert host.job(job)["state"] == "running"


def test_under_podman(podman, machine, folder):  # noqa: F811
    machine.configure('[defaults]\ngrace = "1s"\n')
    root = make_bare_root(machine.folder / "bare")

    def command(*options):
        limits = ("--ulimit=nofile=1024:1024", "--ulimit=nproc=1024:1024")
        own = ("--cgroups=no-conmon", f"--cgroup-parent={folder.name}", *limits, "--rootfs")
        words = in_container(machine, *options, image_options=own)[1:]
        return ["podman", *(root if word == "bare" else word for word in words)]

    assert "left behind" not in machine.gpu("run", "--", *command("--seconds", 0, "--exit", 3), expect=3).stderr
    job = machine.submit("--gpu-ids", 1, "--", *command("--ignore-term"))
    assert until(lambda: processes_on(machine.status(), 1), "the worker")[0]["job"] == job
    machine.gpu("cancel", job)
    assert machine.states() == ["free", "free"]
    assert podman("ps", "--all", "--quiet").stdout == ""
