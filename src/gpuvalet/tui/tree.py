"""A process among its ancestors and descendants."""

from __future__ import annotations

from collections.abc import Iterator

from gpuvalet.client.overview import read_overview
from gpuvalet.model.commands import summarize
from gpuvalet.model.secrets import mask
from gpuvalet.model.snapshot import Process
from gpuvalet.model.text import cut, fit, printable
from gpuvalet.model.units import format_memory
from gpuvalet.probe import host, procfs
from gpuvalet.probe.naming import veiled_process
from gpuvalet.settings.home import Home

_MOST_ROWS, _MOST_LEVELS = 300, 16


def lines(home: Home, pid: int, columns: int) -> list[str]:
    overview, stats = read_overview(home), {stat.pid: stat for stat in procfs.every_process()}
    children: dict[int, list[int]] = {}
    for stat in stats.values():
        children.setdefault(stat.parent, []).append(stat.pid)
    top = pid
    for _ in range(_MOST_LEVELS):  # of each ancestor, only the line that leads here
        if top not in stats or stats[top].parent not in stats:
            break
        children[stats[top].parent], top = [top], stats[top].parent

    def branches(member: int, lead: str, under: str) -> Iterator[tuple[procfs.Stat, str]]:
        yield stats[member], lead
        below = children.get(member, []) if len(under) < 6 * _MOST_LEVELS else []
        for child in below:
            is_last = child == below[-1]
            yield from branches(child, under + ("└ " if is_last else "├ "), under + ("  " if is_last else "│ "))

    rows = list(branches(top, "", "")) if top in stats else []
    shown = [f"{'PID':>7}  {'USER':<10}  {'RAM':>9}  COMMAND"]
    for stat, lead in rows[:_MOST_ROWS]:
        process = veiled_process(_described(stat), overview)
        user, what = fit(printable(process.user or "?"), 10), printable((process.command or "?")[:400])
        line = cut(f"{stat.pid:>7}  {user}  {format_memory(stat.ram_bytes / 2**20):>9}  {lead}{what}", columns)
        shown.append(f"\x1b[1m{line}\x1b[0m" if stat.pid == pid else line)
    return shown + [f"and {len(rows) - _MOST_ROWS} more"] * (len(rows) > _MOST_ROWS)


def _described(stat: procfs.Stat) -> Process:
    uid = procfs.uid(stat.pid)
    is_named = stat.name.startswith("gpuvalet-")
    argv = mask((stat.state != "D" and not is_named and procfs.argv(stat.pid)) or [stat.name])  # in D, a read can block
    return Process(stat.pid, user=None if uid is None else host.user_name(uid), argv=argv, command=summarize(argv))
