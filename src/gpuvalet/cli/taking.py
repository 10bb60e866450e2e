"""What `gpu free` and `gpu kill` share: show the plan, ask, act, and say what is left."""

from __future__ import annotations

import argparse
import os
import sys
import time
from collections.abc import Callable, Sequence

from gpuvalet.cli.terminal import Screen, confirm, say, write, write_json
from gpuvalet.cli.views import holders as view
from gpuvalet.daemon import client
from gpuvalet.daemon.desk import OwnDesk, open_desk
from gpuvalet.daemon.endings import ENDED, KILLED
from gpuvalet.daemon.taking import GONE, Order
from gpuvalet.model.errors import Failure
from gpuvalet.model.holder import ORPHAN, Holder, Survey
from gpuvalet.model.reason import Reason
from gpuvalet.model.snapshot import Gpu
from gpuvalet.model.text import wrap
from gpuvalet.model.units import format_exact_duration, format_memory
from gpuvalet.policy import freeing
from gpuvalet.settings.home import Home

_RETURN_S = 5.0  # for memory to show as free once its processes have gone
_STOPPED = "stopped"


class Taking:
    def __init__(self, args: argparse.Namespace, pids: Sequence[int] = ()) -> None:
        self._args, self._pids, self._home, self._columns = args, pids, Home(), Screen().columns
        self._desk = open_desk(self._home)

    def close(self) -> None:
        self._desk.close()

    def look(self) -> Survey:
        if isinstance(self._desk, OwnDesk):
            say("no daemon has been watching, so idleness is judged on a few seconds.")
        return self._desk.look(self._pids)

    def show(
        self, survey: Survey, plan: freeing.Plan, *, others: Sequence[Holder] = (), is_final: bool = False
    ) -> None:
        """The plan, with `others` that could be picked. Only the last thing that is shown is printed as JSON."""
        rows = [*plan.chosen, *others]
        lines = [] if self._pids else view.standing(survey, plan.devices, rows, self._columns)
        lines += view.table(rows, plan.chosen, self._columns) if rows else []
        if not self._args.json:
            write("".join(f"{line}\n" for line in lines))
        elif is_final:
            write_json(view.document(survey, plan.devices, plan.chosen, {}, reached=plan.reaches))
        elif not self._args.yes:
            os.write(2, "".join(f"{line}\n" for line in lines).encode(errors="backslashreplace"))

    def carry_out(
        self,
        survey: Survey,
        plan: freeing.Plan,
        others: Sequence[Holder] = (),
        shortfall: Callable[[Survey, Sequence[Gpu]], Failure | None] = lambda *_: None,
    ) -> int:
        """`shortfall` says how a survey misses what was asked for."""
        self.show(survey, plan, others=others, is_final=self._args.dry_run)
        if self._args.dry_run:
            return 0
        chosen = plan.chosen if self._args.yes else _ask(plan.chosen, others)
        outcomes = self._act(survey, chosen)
        failed = [holder for holder in chosen if outcomes[holder].code not in (ENDED, KILLED, GONE, _STOPPED)]
        # Whoever picks others than the plan's has changed the goal.
        is_short = shortfall if set(chosen) == set(plan.chosen) else lambda *_: None
        deadline = time.monotonic() + _RETURN_S * (not failed)
        while True:
            after = self._desk.look(patient=False)
            devices = [now for now in after.devices if any(now.label == each.label for each in plan.devices)]
            problem = _not_back(survey, after, devices, chosen) or is_short(after, devices)
            if problem is None or not plan.reaches or time.monotonic() > deadline:
                break
            time.sleep(0.2)
        if self._args.json:
            write_json(view.document(after, devices, chosen, outcomes, reached=not (failed or problem)))
        else:
            lines = [line for each in chosen for line in wrap(f"{each.title} {outcomes[each].text}.", self._columns)]
            write("".join(f"{line}\n" for line in lines + view.standing(after, devices, (), self._columns)))
        if failed:
            raise Failure(f"{failed[0].title} {outcomes[failed[0]].text}.", outcomes[failed[0]].advice)
        if problem:
            raise problem
        return 0

    def _act(self, survey: Survey, chosen: Sequence[Holder]) -> dict[Holder, Reason]:
        outcomes = {}
        for holder in chosen:
            if holder.service:
                outcomes[holder] = self._stop(holder.service)
                if outcomes[holder].code != _STOPPED:  # the rest alone would be ended in vain
                    return dict.fromkeys(chosen, Reason("spared", "was left alone")) | outcomes
        if rest := [holder for holder in chosen if not holder.service]:
            targets = [(holder.members, holder.job) for holder in rest]
            order = Order(survey.boot_id, targets, bool(self._pids), self._args.force)
            outcomes |= zip(rest, self._desk.end(order), strict=True)
        return outcomes

    def _stop(self, name: str) -> Reason:
        for_s = self._args.for_s
        try:
            for _ in client.follow(self._home, {"op": "service_stop", "names": [name], "for_s": for_s}):
                pass
        except Failure as failure:
            return Reason("not_stopped", f"was not stopped: {failure.cause.removesuffix('.')}", failure.advice)
        until = f"for {format_exact_duration(for_s)}" if for_s else f"until `gpu service start {name}`"
        return Reason(_STOPPED, f"is stopped {until}")


def _ask(chosen: Sequence[Holder], others: Sequence[Holder]) -> Sequence[Holder]:
    rows = [*chosen, *others]
    if len(rows) == 1 or not os.isatty(0):
        confirm("Go ahead?")
        return chosen
    while True:
        os.write(2, b"Go ahead, or pick rows (like 1,2)? [y/N/rows] ")
        words = sys.stdin.readline().lower().replace(",", " ").split()
        if words in (["y"], ["yes"]):
            return chosen
        if not words or not words[0][0].isdigit():
            raise Failure("nothing was done.")
        by_number = {str(number): holder for number, holder in enumerate(rows, 1)}
        if set(words) <= by_number.keys():
            return [holder for number, holder in by_number.items() if number in words]
        say(f"the rows are 1 to {len(rows)}.")


def _not_back(before: Survey, after: Survey, devices: Sequence[Gpu], ended: Sequence[Holder]) -> Failure | None:
    """Memory that has outlived its process shows as more that is lost; that of orphans, as no less."""
    for device in devices:
        lost_mib, was_lost_mib = freeing.lost_on(after, device), freeing.lost_on(before, device)
        here = [holder for holder in ended if holder.is_on(device)]
        had_orphans = any(holder.kind == ORPHAN for holder in here)
        grown_mib = lost_mib - was_lost_mib
        if (had_orphans and lost_mib and grown_mib >= 0) or grown_mib > sum(
            each.mib_on(device) for each in here
        ) / 2 > 0:
            return Failure(f"{format_memory(lost_mib)} on {device.label} has not come back.")
    return None
