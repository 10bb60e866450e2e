"""The part of a report that says whose the hours were."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from heapq import nlargest
from sqlite3 import Connection
from typing import NamedTuple

from gpuvalet.model.report import ServiceUsage, UserUsage, Waste
from gpuvalet.store.history.spans import WITHIN, Span

MS_AN_HOUR, MJ_A_KWH = 3.6e6, 3.6e9
_WASTES = 10
_LEAST_WASTE_MS = 1000


class Scope(NamedTuple):
    user: str | None = None
    job: int | None = None
    submitted: float | None = None

    @property
    def condition(self) -> tuple[str, tuple[object, ...]]:
        if self.job is not None:
            return "job = ? AND submitted = ?", (self.job, self.submitted)
        return ("1", ()) if self.user is None else ("user = ?", (self.user,))


@dataclass(slots=True)
class _Sum:
    held_ms: int = 0
    used_ms: int = 0
    idle_ms: int = 0
    energy_mj: int = 0
    peak_mib: int = 0


@dataclass(slots=True)
class _Idling:
    works: set[int] = field(default_factory=set)
    gpus: set[int] = field(default_factory=set)
    idle_ms: int = 0
    peak_mib: int = 0
    start: float = float("inf")
    end: float = 0


class Holdings:
    """One pass over the uses, which are the bulk of the history."""

    def __init__(self, database: Connection, spans: Sequence[Span], step_s: int, scope: Scope) -> None:
        self._database, self._spans, self._scope = database, spans, scope
        self.by_step: defaultdict[tuple[int, int], Counter[str]] = defaultdict(Counter)  # ms by GPU and time
        self._users: defaultdict[str, _Sum] = defaultdict(_Sum)
        self._services: Counter[str] = Counter()
        self._idling: defaultdict[object, _Idling] = defaultdict(_Idling)
        condition, values = scope.condition
        query = f"""
            SELECT user, service, job, submitted, sums.* FROM (
                SELECT time - time % {step_s} AS step, gpu, work, sum(held_ms), sum(used_ms), sum(idle_ms),
                    sum(energy_mj), coalesce(max(memory_mib), 0), coalesce(max(owner_mib), 0), min(time), max(time)
                FROM uses WHERE {WITHIN} GROUP BY step, gpu, work
            ) AS sums CROSS JOIN works ON id = work WHERE {condition}"""
        for span in spans:
            for row in database.execute(query, (*span, *values)):
                user, service, job, submitted, step, gpu, work, held, used, idle, energy, own, owned, first, last = row
                if service:
                    self.by_step[gpu, step][f"service {service}"] += held
                    self._services[service] += held
                    continue
                if user:
                    self.by_step[gpu, step][user] += held
                    total = self._users[user]
                    total.held_ms += held
                    total.used_ms += used
                    total.idle_ms += idle
                    total.energy_mj += energy
                    total.peak_mib = max(total.peak_mib, owned if scope.job is None else own)
                if idle:
                    run = self._idling[(job, submitted) if job else work]
                    run.works.add(work)
                    run.gpus.add(gpu)
                    run.idle_ms += idle
                    run.peak_mib = max(run.peak_mib, own)
                    run.start, run.end = min(run.start, first), max(run.end, last + max(span.width, idle // 1000))

    def users(self, since: float, until: float) -> tuple[UserUsage, ...]:
        condition, values = self._scope.condition
        query = f"""SELECT user, count(*), sum(failed), avg(wait_s), max(wait_s) FROM runs
            WHERE time >= ? AND time < ? AND {condition} GROUP BY user"""
        runs = {user: rest for user, *rest in self._database.execute(query, (since, until, *values))}
        users = []
        for user in {*self._users, *runs}:
            total = self._users[user]
            hours = (total.held_ms / MS_AN_HOUR, total.used_ms / MS_AN_HOUR, total.idle_ms / MS_AN_HOUR)
            energy_kwh = total.energy_mj / MJ_A_KWH or None
            jobs, failed, mean_s, longest_s = runs.get(user, (0, 0, None, None))
            users.append(UserUsage(user, *hours, total.peak_mib or None, energy_kwh, jobs, failed, mean_s, longest_s))
        return tuple(sorted(users, key=lambda each: (-each.gpu_hours, each.user)))

    def services(self) -> tuple[ServiceUsage, ...]:
        down_ms, asides = Counter[str](), Counter[str]()
        query = f"SELECT service, sum(down_ms), sum(asides) FROM outages WHERE {WITHIN} GROUP BY service"
        for span in self._spans if self._scope == Scope() else ():
            for name, ms, times in self._database.execute(query, span):
                down_ms[name] += ms
                asides[name] += times
        return tuple(
            ServiceUsage(name, self._services[name] / MS_AN_HOUR, down_ms[name] / MS_AN_HOUR, asides[name])
            for name in sorted({*self._services, *down_ms})
        )

    def wastes(self) -> tuple[Waste, ...]:
        largest = nlargest(_WASTES, self._idling.values(), key=lambda run: run.idle_ms)
        return tuple(self._waste(run) for run in largest if run.idle_ms >= _LEAST_WASTE_MS)

    def _waste(self, run: _Idling) -> Waste:
        works = f"FROM works WHERE id IN ({', '.join(map(str, run.works))})"
        query = f"SELECT user, coalesce(notebook, command, container), job {works} ORDER BY id LIMIT 1"
        user, what, job = self._database.execute(query).fetchone()
        first, last = self._database.execute(f"SELECT min(first), max(last) {works}").fetchone()
        numbers = dict(self._database.execute("SELECT id, number FROM gpus"))
        gpus = tuple(sorted({numbers[gpu] for gpu in run.gpus}))
        start, end = max(run.start, first), min(run.end, last, self._spans[-1].end)
        return Waste(run.idle_ms / MS_AN_HOUR, gpus, user, what, job, run.peak_mib or None, start, end)
