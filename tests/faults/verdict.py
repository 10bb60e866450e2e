"""Judge a soak by the rig's log and by what each command printed. Each function yields what was wrong."""

import statistics
from collections import Counter, defaultdict

from tests.faults.crowd import BLINDING, SERVICE_MIB, accepted_as
from tests.machine import is_alive

CARD_MIB = 24256
# From a grant to the job's first allocation, on a busy machine. What arrives in between, nobody could have known of.
GRANT_AGE_S = 8
MOST_GROWTH_KIB, MOST_GROWTH_FDS = 1024, 5
_JOBS = ("submit", "run")


def of_jobs(crowd, runs, record):
    by_tag, by_name = defaultdict(list), Counter(job["name"] for job in record.values())
    for run in runs:
        by_tag[run.tag].append(run)
    on_record = {job["name"]: job for job in record.values()}
    for tag, work in crowd.work.items():
        own, job, said = by_tag[tag], on_record.get(f"j{tag}"), crowd.said[work.client]
        if len(own) > 1 or by_name[f"j{tag}"] > 1:
            yield f"{work.kind} {tag} ran twice"
        if any(run.uid not in (None, work.user.pw_uid) for run in own):
            yield f"{work.kind} {tag} ran as another user"
        if work.kind not in _JOBS or work.is_cancelled:
            continue
        is_accepted = job or (work.kind == "submit" and accepted_as(said))
        if not is_accepted and not any(cause in said for cause in ("daemon is not running", "daemon went away")):
            yield f"{work.kind} {tag} was refused: {said}"
        elif is_accepted and not (own and job):
            yield f"{work.kind} {tag} was lost: {said} {job}"
        elif job and job["exit_code"] != (1 if own[0].trouble else work.exit_code):
            yield f"{work.kind} {tag} has the wrong exit code on record: {job}"


def of_signals(crowd, runs):
    for run in runs:
        work = crowd.work.get(run.tag)
        if work and not (work.is_cancelled or work.kind == "idle" or run.trouble) and run.status != work.exit_code:
            yield f"{work.kind} {run.tag} was signalled: {run}"


def of_gpus(crowd, runs):
    def claim_mib(run):
        claim = crowd.work[run.tag].claim_mib if run.tag else SERVICE_MIB
        return CARD_MIB if claim is None else claim

    placed = [run for run in runs if run.start_s]
    for run in (run for run in placed if claim_mib(run)):
        there = [other for other in placed if other is not run and other.is_on(run.gpu, run.start_s)]
        long_ago_s = run.start_s - GRANT_AGE_S
        if run.trouble == "oom" or claim_mib(run) + sum(map(claim_mib, there)) > CARD_MIB:
            yield f"GPU {run.gpu} was over-granted: {run} beside {there}"
        elif claim_mib(run) == CARD_MIB and any(other.start_s < long_ago_s for other in there):
            yield f"GPU {run.gpu} was granted whole over an outsider: {run} beside {there}"
        for fault in crowd.faults:
            if (
                fault.gpu == run.gpu
                and fault.pair in BLINDING
                and fault.start_s < long_ago_s < run.start_s < fault.end_s
            ):
                yield f"GPU {run.gpu} was granted while it could not be read: {run} in {fault}"


def of_service(runs):
    if (copies := sum(not run.tag and run.status is None and is_alive(run.pid) for run in runs)) != 1:
        yield f"the service has {copies} copies at the end"


def of_commands(crowd):
    for client, said in crowd.said.items():
        if "Traceback" in said or "internal error" in said:
            yield f"{client.args[:3]} crashed: {said}"


def growth(readings):
    """KiB and descriptors, in the third fifth of one daemon's life and in the last. It warms up in the first two."""
    fifth = len(readings) // 5
    parts = readings[2 * fifth : 3 * fifth], readings[-fifth:]
    return [(statistics.median_low(kib for kib, _ in part), min(fds for _, fds in part)) for part in parts]


def of_growth(readings):
    (kib, fds), (last_kib, last_fds) = growth(readings)
    if last_kib > kib + MOST_GROWTH_KIB:
        yield f"the daemon's memory grew from {kib} to {last_kib} KiB"
    if last_fds > fds + MOST_GROWTH_FDS:
        yield f"the daemon's descriptors grew from {fds} to {last_fds}"
