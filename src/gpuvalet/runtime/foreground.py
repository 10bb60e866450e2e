"""`gpu run` as the keeper of its own job."""

import os
import signal
from collections.abc import Callable, Sequence

from gpuvalet.model.commands import mentions_engine
from gpuvalet.model.job import Job
from gpuvalet.model.units import format_memory
from gpuvalet.probe.identity import identity_of
from gpuvalet.probe.own_environment import own_environment
from gpuvalet.runtime import tree
from gpuvalet.runtime.container import Engine
from gpuvalet.runtime.environment import job_environment
from gpuvalet.runtime.keeper import Keeper
from gpuvalet.runtime.relay import Relay
from gpuvalet.runtime.signals import interrupted


def keep_in_foreground(
    job: Job,
    argv: Sequence[str],
    grace_s: float,
    say: Callable[[str], None],
    report_start: Callable[[int], int],
    on_end: Callable[[], None],
) -> int:
    """Returns the exit code. `report_start` tells the daemon the command's PID, and returns the open run file."""
    keeper = Keeper(say, job.request.time_s, grace_s)
    if _has_children():  # inherited from the shell, like the `tee` of `> >(tee log)`
        keeper.spared |= set(map(identity_of, tree.descendants(os.getpid())))
    environment, engine = job_environment(job, own_environment()), None
    if mentions_engine(argv):
        from gpuvalet.model.container_command import confined

        if container := confined(argv, job):
            argv, engine = container.argv, Engine(container.engine, container.label, environment)
            if container.note:
                say(container.note)
    keeper.prepare(argv, environment, lambda: None, engine)
    record = report_start(keeper.leader)
    _let_go_of_streams()
    relay = Relay(keeper)
    status = keeper.keep(record, relay)
    relay.close()
    keeper.sweep(record)
    if status == -signal.SIGKILL and job.request.ram_mib and not keeper.was_stopped:
        say(f"the command was killed, perhaps for going over its {format_memory(job.request.ram_mib)} of --ram")
    on_end()
    if status == -signal.SIGINT:
        return interrupted()
    return status if status >= 0 else 128 - status


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def _let_go_of_streams() -> None:
    """So that a pipe's other end sees the command close it."""
    nowhere = os.open(os.devnull, os.O_RDWR)
    os.dup2(nowhere, 0)
    os.dup2(nowhere, 1)
    os.close(nowhere)
