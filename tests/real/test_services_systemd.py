import json
import shlex

import pytest

from gpuvalet.model.records import to_record
from gpuvalet.model.service import KILL, LOOK, PODMAN, START, STOP, SYSTEMD, Report, Service, Sighting
from tests.machine import until
from tests.real import test_systemd
from tests.real.booted import OTHER, OWNER, OWNERS_GPU, Booted
from tests.real.components import make_bare_root, require
from tests.real.service_yard import (
    QUICK,
    await_state,
    displace,
    starts_of,
    table,
    whole_card,
    worker,
)

pytestmark = [pytest.mark.real, pytest.mark.parametrize("box", ["pure v2"], indirect=True)]

box = test_systemd.box
UP, DOWN = Report(Sighting(True)), Report(Sighting(False))
AS_OWNER = {"user": OWNER, "env": {"XDG_RUNTIME_DIR": f"/run/user/{OWNER.pw_uid}"}}
_ONE_ERRAND = """\
import json, os, sys, types
from gpuvalet.daemon.services.errands import Errands, Events
from gpuvalet.model.records import service_from
errands = Errands(types.SimpleNamespace(folder=os.environ["HOME"]), events := Events())
errand = errands.send(sys.argv[1], service_from(json.loads(sys.argv[2])))
while not errand.report:
    errands.tidy()
    events.wait()
print(json.dumps([vars(errand.report.sighting), errand.report.error]))
"""


def order(box, verb, unit="app", by=None, **fields):
    service = json.dumps(to_record(Service(unit, **{"manager": SYSTEMD, "target": f"{unit}.service"} | fields)))
    sighting, error = json.loads(box.call("/home/owner/venv/bin/python", "-c", _ONE_ERRAND, verb, service, user=by))
    return Report(Sighting(**sighting), error)


def write(box, path, text):
    box.path(path).parent.mkdir(parents=True, exist_ok=True)
    box.path(path).write_text(text)


def add_unit(box, name, mem, *words, unit="", service="", owned=False):
    """Write and start it, but do not enable it: only gpuvalet would bring it back after a boot."""
    variables = f"Environment=NVML_RIG={box.rig} CUDA_VISIBLE_DEVICES=0"
    command = shlex.join(worker(box, mem, *words))
    text = f"[Unit]\n{unit}\n[Service]\nExecStart={command}\n{variables}\nRestart=always\n{service}\n"
    write(box, f"/etc/systemd/{'user' if owned else 'system'}/{name}.service", text)
    box.call("systemctl", *(["--user"] if owned else []), "start", name, **(AS_OWNER if owned else {}))
    starts_of(box, mem, 1)


def log_in(box):
    box.call("loginctl", "enable-linger", OWNER.pw_name)
    until(lambda: box.property_of(f"user@{OWNER.pw_uid}.service", "ActiveState") == "active", "the user's manager")


def share(box, tables=""):
    write(box, "/etc/gpuvalet/config.toml", f"shared = true\n{QUICK}{tables}")
    box.install()


# The orders alone


def test_units_that_could_not_be_stopped_or_restored_say_so_and_are_left_running(box):
    add_unit(box, "plain", 1000)
    add_unit(box, "masked", 1100)
    box.path("/etc/systemd/system/masked.service").unlink()
    box.call("systemctl", "mask", "masked")
    add_unit(box, "refusing", 1200, unit="RefuseManualStop=yes")
    box.call("systemd-run", "--unit=fleeting", "sleep", "infinity")
    for unit, by, word in [
        ("masked", None, "masked"),
        ("refusing", None, "RefuseManualStop"),
        ("fleeting", None, "transient"),
        ("plain", OWNER, "only root"),
    ]:
        report = order(box, STOP, unit, by)
        assert (report.sighting.is_up, word in report.sighting.obstacle, word in report.error) == (True, True, True)
    assert "only a daemon that runs as root" in order(box, LOOK, "plain", OWNER, user=OTHER.pw_name).sighting.obstacle
    assert order(box, LOOK, "absent") == DOWN
    assert "not found" in order(box, START, "absent").error
    assert not box.events("end")


def test_a_user_whom_polkit_allows_steers_a_system_unit_and_a_look_disturbs_nothing(box):
    rule = """polkit.addRule(function(action, subject) {
        if (subject.user == "owner" && action.lookup("unit") == "app.service"
            && ["start", "stop"].indexOf(action.lookup("verb")) >= 0) return polkit.Result.YES;
    });"""
    write(box, "/etc/polkit-1/rules.d/50-app.rules", rule)
    box.call("systemctl", "restart", "polkit")
    add_unit(box, "app", 3000)
    before = box.call("systemctl", "list-units", "--state=active", "--type=service")
    assert order(box, LOOK, by=OWNER) == UP
    assert (box.call("systemctl", "list-units", "--state=active", "--type=service"), box.events("end")) == (before, [])
    assert [order(box, verb, by=OWNER) for verb in (STOP, START)] == [DOWN, UP]


def test_its_socket_and_the_units_that_need_it_go_and_return_with_it(box):
    write(box, "/etc/systemd/system/app.socket", "[Socket]\nListenStream=/run/app.sock\n")
    add_unit(
        box,
        "app",
        3000,
    )
    box.call("sh", "-c", "systemctl stop app && systemctl start app.socket && systemctl start app")
    add_unit(box, "front", 1000, unit="Requires=app.service")

    def states():
        return box.call("systemctl", "is-active", "app.socket", "front", expect=None).split()

    assert [order(box, STOP), order(box, STOP)] == [DOWN, DOWN]
    until(lambda: states() == ["inactive"] * 2)
    assert order(box, START) == UP
    until(lambda: states() == ["active"] * 2)


def test_a_unit_that_ignores_term_is_killed_for_good(box):
    add_unit(box, "app", 3000, "--ignore-term", service="TimeoutStopSec=600\nRestartSec=0")
    assert order(box, STOP, stop_timeout_s=0.5) == Report(Sighting(True), "it did not stop within 0.5s")
    assert [order(box, KILL), order(box, KILL), len(box.events("start"))] == [DOWN, DOWN, 1]


def test_a_unit_that_keeps_failing_fails_its_start(box):
    write(box, "/etc/systemd/system/app.service", "[Service]\nExecStart=false\nRestart=always\n")
    assert "journalctl -u app.service" in order(box, START, ready=("false",)).error


def test_a_podman_container_that_a_unit_runs_is_steered_by_that_unit(box):
    require("podman", "crun")
    settings = '[containers]\nkeyring = false\n[engine]\nruntime = "crun"\ncgroup_manager = "cgroupfs"\n'
    write(box, "/etc/containers/containers.conf", settings)
    storage = '[storage]\ndriver = "vfs"\nrunroot = "/run/containers"\ngraphroot = "/var/lib/containers"\n'
    write(box, "/etc/containers/storage.conf", storage)
    podman = [  # as Quadlet writes it, but with no cgroups, which a container in a container cannot have
        *("podman", "run", "--name=app", "--replace", "--rm", "-d", "--sdnotify=conmon", "--cgroups=disabled"),
        *("--network=none", "--ulimit=nofile=1024:1024", "--ulimit=nproc=1024:1024", "-v", "/usr:/usr:ro"),
        *("--rootfs", str(make_bare_root(box.folder / "bare")), "timeout", "600", "sleep", "600"),
    ]
    unit = "[Service]\nType=notify\nNotifyAccess=all\nDelegate=yes\nKillMode=mixed\nRestart=always\n"
    unit += f"Environment=PODMAN_SYSTEMD_UNIT=%n\nExecStart={shlex.join(podman)}\nExecStop=podman rm -f -i app\n"
    write(box, "/etc/systemd/system/runs-app.service", unit)
    box.call("systemctl", "start", "runs-app", expect=None)
    if box.property_of("runs-app", "ActiveState") != "active":
        pytest.skip(f"Podman cannot start a container here: {box.call('journalctl', '-g', 'Error')[-400:]}")
    app = {"manager": PODMAN, "target": "app"}
    for verb in (STOP, KILL):
        assert [order(box, LOOK, **app), order(box, verb, **app)] == [UP, DOWN]
        until(lambda: box.property_of("runs-app", "ActiveState") in ("inactive", "failed"), "the unit to be down")
        assert order(box, START, **app) == UP


# End to end


def test_a_shared_daemon_discovers_and_moves_a_system_unit_and_a_users(box):
    log_in(box)
    add_unit(box, "llm", 3000)
    add_unit(box, "mine", 4000, owned=True)
    share(box)
    assert 'user = "owner"' in box.gpu("service", "discover", user=OTHER).stdout
    assert sorted(json.loads(box.gpu("service", "discover", "--write", "--json").stdout)["written"]) == ["llm", "mine"]
    displace(box)
    assert [starts_of(box, mem, 2)[1]["uid"] for mem in (3000, 4000)] == [0, OWNER.pw_uid]


def test_a_service_started_by_command_outlives_the_daemons_unit(box):
    script = f"echo $$ > app.pid; exec env NVML_RIG={box.rig} CUDA_VISIBLE_DEVICES=0 {shlex.join(worker(box, 3000))}"
    scripts = {"start": script, "stop": "kill $(cat app.pid)", "running": "kill -0 $(cat app.pid)"}
    commands = {key: ["sh", "-c", f"cd; {text}"] for key, text in scripts.items()}
    share(box, table("app", **commands, user=OTHER.pw_name, pidfile="/home/other/app.pid", gpus=[0]))
    box.gpu("service", "start", "app")
    box.call("systemctl", "restart", "gpuvalet")
    await_state(box, "app", "running")
    assert not box.events("end")
    displace(box)
    assert [start["uid"] for start in starts_of(box, 3000, 2)] == [OTHER.pw_uid] * 2


@pytest.mark.parametrize("go_down", [Booted.shut_down, Booted.lose_power])
def test_a_unit_that_stepped_aside_returns_after_a_reboot(box, go_down):
    add_unit(box, "app", 3000)
    share(box, table("app", systemd="app"))
    box.submit("--priority", "high", "--gpu-ids", 0, "--", *whole_card(box))
    starts_of(box, 23000, 1)
    go_down(box)
    box.boot()
    starts_of(box, 3000, 2)


def test_a_user_sets_up_with_one_command_and_their_unit_returns_after_a_reboot(box):
    log_in(box)
    add_unit(box, "mine", 4000, owned=True)
    box.command = OWNERS_GPU
    assert "starts at boot" in box.gpu("service", "discover", "--write", "--yes", **AS_OWNER).stderr
    assert "install" not in box.gpu("service", "discover", "--write", **AS_OWNER).stderr
    box.submit("--priority", "high", "--gpu-ids", 0, "--", *whole_card(box), user=OWNER)
    starts_of(box, 23000, 1)
    box.lose_power()
    box.boot()
    starts_of(box, 4000, 2)
