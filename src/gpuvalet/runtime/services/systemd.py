"""A systemd unit, of the system or of a user."""

import contextlib

from gpuvalet.model.service import Service
from gpuvalet.runtime.services.files import ServiceFiles
from gpuvalet.runtime.services.runner import ASK_S, Outcome, Runner
from gpuvalet.runtime.services.trouble import Trouble

_PROPERTIES = (
    "Id,LoadState,ActiveState,Job,Result,MainPID,Transient,RefuseManualStart,RefuseManualStop,"
    "TriggeredBy,RequiredBy,BoundBy,ConsistsOf"
)
_DOWN = ("inactive", "failed")
_COMPANIONS = "companions"
_DENIALS = ("access denied", "authentication required", "permission denied")


class Unit:
    def __init__(self, name: str, service: Service, runner: Runner, files: ServiceFiles, is_users: bool | None) -> None:
        """With `is_users` None, the user's own manager is asked first."""
        self._name, self._service, self._runner, self._files = name, service, runner, files
        self._is_users = is_users
        self.facts: dict[str, str] = {}

    def is_up(self) -> bool:
        self.facts = self._find() if self._is_users is None else self._show(self._name)[0]
        return self.facts.get("ActiveState", "inactive") not in _DOWN or self._has_job()

    def obstacle(self) -> str | None:
        if not self._service.start:
            if self.facts.get("Transient") == "yes":
                return "a stop would delete it (a transient unit)"
            if self.facts.get("LoadState") != "loaded":
                return f"it could not be started again (its unit is {self.facts.get('LoadState')})"
            if self.facts.get("RefuseManualStart") == "yes":
                return "it could not be started again (RefuseManualStart)"
        if not self._service.stop and self.facts.get("RefuseManualStop") == "yes":
            return "its unit refuses to be stopped (RefuseManualStop)"
        if not (self._service.start and self._service.stop) and self._is_forbidden():
            return "only root may stop and start this system unit"
        return None

    def is_settled(self) -> bool:
        return self.facts.get("ActiveState") != "activating" and not self._has_job()

    def stop(self, timeout_s: float) -> None:
        self._systemctl("stop", "--no-block", "--", *self._note_companions(), self._name).checked()

    def kill(self) -> None:
        # The stop comes first: a unit that dies with a stop pending is not restarted.
        with contextlib.suppress(Trouble):
            self.stop(0)
        outcome = self._systemctl("kill", "--signal=KILL", "--", self._name)
        if outcome.code and self.is_up():
            outcome.checked()

    def start(self) -> None:
        if not self.is_up():
            self._systemctl("reset-failed", "--", self._name)  # or its limit on starts may refuse this one
        companions = self._files.recall(_COMPANIONS) or []
        # A socket unit refuses to start once its service runs.
        sockets = [name for name in companions if name.endswith(".socket")]
        if sockets:
            self._systemctl("start", "--", *sockets)
        self._systemctl("start", "--no-block", "--", self._name).checked()
        if others := [name for name in companions if name not in sockets]:
            self._systemctl("start", "--no-block", "--", *others)
        self._files.forget(_COMPANIONS)

    def last_words(self) -> str:
        result, scope = self.facts.get("Result", "success"), " --user" if self._is_users else ""
        return f"{'' if result == 'success' else f'{result}; '}see `journalctl{scope} -u {self._name}`"

    def _note_companions(self) -> list[str]:
        """Note what a stop takes down besides, for `start`. Returns the sockets and timers that would undo it."""
        if not self.facts:
            self.is_up()
        triggers = self.facts.get("TriggeredBy", "").split()
        dependents = " ".join(self.facts.get(key, "") for key in ("RequiredBy", "BoundBy", "ConsistsOf")).split()
        related = triggers + [name for name in dependents if name.endswith((".service", ".socket"))]
        active = [facts["Id"] for facts in self._show(*related) if facts["ActiveState"] not in _DOWN] if related else []
        if active:
            self._files.note(_COMPANIONS, sorted({*active, *(self._files.recall(_COMPANIONS) or ())}))
        return [name for name in active if name in triggers]

    def _is_forbidden(self) -> bool:
        if self._is_users or self._runner.uid == 0:
            return False
        # systemd checks the right to stop the unit, and only then rejects this mode, which is valid for starts alone.
        answer = self._systemctl("stop", "--job-mode=isolate", "--", self._name).err.lower()
        return any(denial in answer for denial in _DENIALS)

    def _has_job(self) -> bool:
        return self.facts.get("Job", "") not in ("", "0")

    def _find(self) -> dict[str, str]:
        self._is_users = True
        with contextlib.suppress(Trouble):
            facts = self._show(self._name)[0]
            if facts.get("LoadState") != "not-found" or facts.get("ActiveState") not in _DOWN:
                return facts
        self._is_users = False
        return self._show(self._name)[0]

    def _show(self, *names: str) -> list[dict[str, str]]:
        blocks = self._systemctl("show", f"--property={_PROPERTIES}", "--", *names).checked().strip().split("\n\n")
        units = [dict(line.partition("=")[::2] for line in block.splitlines()) for block in blocks]
        if not all("ActiveState" in facts for facts in units):
            raise Trouble("systemd does not run here")
        return [{"Id": name} | facts for name, facts in zip(names, units, strict=False)]

    def _systemctl(self, *words: str) -> Outcome:
        scope = ["--user"] if self._is_users else []
        outcome = self._runner.run(["systemctl", *scope, "--no-ask-password", *words], ASK_S)
        shown = ["systemctl", *scope, words[0], self._name]
        return Outcome(shown, outcome.code, outcome.out, outcome.err)
