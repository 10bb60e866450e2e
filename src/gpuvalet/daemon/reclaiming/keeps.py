"""What `gpu keep` protects. Times are on the boot clock: like the processes, a keep ends with a reboot."""

from __future__ import annotations

from sqlite3 import Connection

from gpuvalet.daemon.ledger import Ledger
from gpuvalet.model.event import Event
from gpuvalet.model.process_id import ProcessId
from gpuvalet.model.records import Record
from gpuvalet.probe import host
from gpuvalet.probe.identity import living
from gpuvalet.store import journal

_FACT = "keeps"
_Name = tuple[int, int] | int  # a PID and its start ticks, or a job


class Keeps:
    def __init__(self, database: Connection | None) -> None:
        stored = journal.fact(database, _FACT, []) if database else []
        self._keeps: dict[_Name, Record] = {
            keep["job"] or tuple(keep["process"]): keep for keep in stored if keep["boot_id"] == host.boot_id()
        }

    def left_s(self) -> dict[_Name, float]:
        now = host.uptime_s()
        return {name: keep["until"] - now for name, keep in self._keeps.items() if keep["until"] > now}

    def in_force(self, ledger: Ledger) -> dict[_Name, Record]:
        def exists(name: _Name) -> bool:
            return bool(ledger.unfinished(name) if isinstance(name, int) else living(ProcessId(*name, host.boot_id())))

        return {name: self._keeps[name] for name in self.left_s() if exists(name)}

    def change(self, ledger: Ledger, name: _Name, title: str, for_s: float, event: Event) -> None:
        """With no time, the keep is taken back."""
        keeps = self.in_force(ledger)
        keeps.pop(name, None)
        if for_s:
            what = {"job": name, "process": None} if isinstance(name, int) else {"job": None, "process": name}
            until = host.uptime_s() + for_s
            keeps[name] = {**what, "boot_id": host.boot_id(), "until": until, "title": title, "uid": event.owner}
        ledger.record(event, facts={_FACT: list(keeps.values())})
        self._keeps = keeps
