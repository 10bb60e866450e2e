"""Find out who and what a PID is."""

from __future__ import annotations

from gpuvalet.model.variables import JOB_MARKER
from gpuvalet.probe import cgroups, host, procfs

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpuvalet.probe.driver import Reading

_NOTEBOOK_VARIABLE = "JPY_SESSION_NAME"
_MAX_LINEAGE = 128


class Describer:
    """Describes the processes of one sample, and asks only once for what several of them share."""

    def __init__(self) -> None:
        self._stats: dict[int, procfs.Stat | None] = {}
        self._users: dict[int, str] = {}
        self._places: dict[bytes, tuple[str | None, str | None, int | None]] = {}
        self._engine_names: dict[str, tuple[str, str | None, str | None]] | None = None
        self._pids_may_be_foreign = host.driver_pids_may_be_foreign()

    def describe(self, pid: int, into: Reading) -> None:
        """Fill `into` with the reads that can block last: the command line, the user database, the engine."""
        lineage = self._lineage(pid)
        if not lineage or (self._pids_may_be_foreign and procfs.has_gpu_open(pid) is False):
            into["hidden"] = True
            return
        stat, uid = lineage[0], procfs.uid(pid)
        container, unit, slice_uid = self._place(pid)
        if container and slice_uid is not None:
            uid = slice_uid
        into.update(
            lineage=tuple((member.pid, member.start_ticks) for member in lineage),
            age_s=max(host.uptime_s() - stat.start_ticks / procfs.TICKS_PER_S, 0),
            ram_bytes=stat.ram_bytes,
            user=None if uid is None else str(uid),
            uid=uid,
            argv=[stat.name],
            container=container and container[:12],
            unit=None if container else unit,
            is_users_own=bool(container or unit) and slice_uid is not None,
        )
        if uid is not None:
            into["user"] = self._users.get(uid) or self._users.setdefault(uid, host.user_name(uid))
        into["argv"] = procfs.argv(pid) or [stat.name]
        if "--multiprocessing-fork" in into["argv"]:  # such a worker's own command line names no script
            into["parent_argv"] = procfs.argv(stat.parent)
        variables = procfs.environment(pid, JOB_MARKER, _NOTEBOOK_VARIABLE)
        into.update(job_marker=variables.get(JOB_MARKER), notebook=_notebook(variables))
        if container:
            into["container"], into["compose"], into["job_label"] = self._container_names(container, lineage)

    def _lineage(self, pid: int) -> list[procfs.Stat]:
        lineage: list[procfs.Stat] = []
        while pid > 0 and len(lineage) < _MAX_LINEAGE:
            stat = self._stats.get(pid) or self._stats.setdefault(pid, procfs.stat(pid))
            if stat is None:
                break
            lineage.append(stat)
            pid = stat.parent
        return lineage

    def _place(self, pid: int) -> tuple[str | None, str | None, int | None]:
        data = procfs.read(pid, "cgroup") or b""
        if data not in self._places:
            text = data.decode(errors="replace")
            self._places[data] = cgroups.container_id(text), cgroups.unit(text), cgroups.slice_uid(text)
        return self._places[data]

    def _container_names(self, container_id: str, lineage: list[procfs.Stat]) -> tuple[str, str | None, str | None]:
        from gpuvalet.probe import containers

        monitors = [member.pid for member in lineage if member.name == "conmon"]
        if name := containers.name_from_monitor(container_id, monitors):
            return name, None, None
        if self._engine_names is None:
            self._engine_names = containers.names_from_engines()
        return self._engine_names.get(container_id, (container_id[:12], None, None))


def _notebook(variables: dict[str, str]) -> str | None:
    session = variables.get(_NOTEBOOK_VARIABLE, "")
    is_uuid = len(session) == 36 and not session.strip("0123456789abcdef-")  # as servers before 2.0.7 set it
    return None if is_uuid else session or None
