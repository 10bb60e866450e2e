"""A Podman container. One that a systemd unit runs (Quadlet) is steered by that unit, which would else restart it."""

from functools import partial

from gpuvalet.model.service import PODMAN, Service
from gpuvalet.runtime.services.engine import Containers, named
from gpuvalet.runtime.services.files import ServiceFiles
from gpuvalet.runtime.services.runner import Runner
from gpuvalet.runtime.services.systemd import Unit
from gpuvalet.runtime.services.trouble import Trouble

_TOPIC = "unit"  # noted, since the unit's stop deletes the container, label and all


class Podman(Containers):
    def __init__(self, name: str, service: Service, runner: Runner, files: ServiceFiles) -> None:
        super().__init__(PODMAN, service, runner, partial(named, runner, PODMAN, name))
        self._files = files
        self.is_left_to_unit = False  # which takes a moment to make the container

    def obstacle(self) -> str | None:
        unit = self._unit()
        return unit.obstacle() if unit else super().obstacle()

    def stop(self, timeout_s: float) -> None:
        if self.is_up() and (unit := self._unit()):
            unit.stop(timeout_s)
        else:
            super().stop(timeout_s)

    def kill(self) -> None:
        if self.is_up() and (unit := self._unit()):
            unit.stop(0)
        super().kill()

    def start(self) -> None:
        if not self.is_up() and (name := self._files.recall(_TOPIC)):
            self._unit_called(name).start()
            self.is_left_to_unit = True
        else:
            super().start()

    def _unit(self) -> Unit | None:
        """The unit that runs the container. The label alone proves nothing: podman-compose sets it, as can an image."""
        for container in self.found:
            if name := container.labels.get("PODMAN_SYSTEMD_UNIT"):
                unit = self._unit_called(name)
                try:
                    is_its = unit.is_up() and unit.facts.get("MainPID") == str(container.monitor_pid)
                except Trouble:
                    is_its = False
                if is_its and self._files.recall(_TOPIC) != name:
                    self._files.note(_TOPIC, name)
                return unit if is_its else None
            self._files.forget(_TOPIC)
        return None

    def _unit_called(self, name: str) -> Unit:
        return Unit(name, self._service, self._runner, self._files, is_users=self._runner.uid != 0)
