"""Cancel, hold and release."""

from dataclasses import replace

from gpuvalet.daemon.ledger import Change
from gpuvalet.daemon.requests.call import Call
from gpuvalet.model.errors import Failure
from gpuvalet.model.job import CANCELLED, QUEUED, Job
from gpuvalet.model.reason import Reason
from gpuvalet.model.records import Record
from gpuvalet.policy.outcome import CANCELLING

_MOST_SHOWN = 20


def cancel(call: Call) -> Record:
    """Others' jobs are cancelled only once the caller has seen them and agreed."""
    daemon, caller = call.daemon, call.caller
    open_jobs = [job for job in call.jobs if not job.finished]
    others = [job for job in open_jobs if job.uid != caller.uid]
    reply: Record = {
        "queued": sum(job.state == QUEUED for job in open_jobs),
        "running": [job.id for job in open_jobs if job.state != QUEUED],
        "finished": [[job.id, job.state] for job in call.jobs if job.finished][:_MOST_SHOWN],
    }
    if call.get("dry_run", False) or (others and not call.get("agreed", False)):
        plan = [f"{job.title}, {job.state}" for job in (others or open_jobs)[:_MOST_SHOWN]]
        return {**reply, "plan": plan, "ids": [job.id for job in open_jobs], "others": len(others)}
    reason, now = Reason(CANCELLING, f"cancelled by {caller.user}"), daemon.clock()
    changed = [
        replace(job, state=CANCELLED, reason=reason, ended=now) if job.state == QUEUED else replace(job, reason=reason)
        for job in open_jobs
    ]
    daemon.ledger.commit([Change(job, "cancel", caller.uid) for job in changed])
    for job_id in reply["running"]:
        daemon.supervisor.look_at(job_id)
    return {**reply, "grace_s": daemon.config.grace_s}


def hold(call: Call) -> Record:
    jobs = [job for job in _queued(call, "held") if job.held_by is None or call.caller.uid != job.uid]
    if impatient := next((job for job in jobs if not job.request.wait), None):
        raise Failure(f"job {impatient.id} does not wait, so it cannot be held.")
    uid = call.caller.uid
    call.daemon.ledger.commit([Change(replace(job, held_by=uid, ready=None), "hold", uid) for job in jobs])
    return {"changed": len(jobs)}


def release(call: Call) -> Record:
    ledger, uid, now = call.daemon.ledger, call.caller.uid, call.daemon.clock()
    jobs = [job for job in call.jobs if job.state == QUEUED and job.held_by is not None]
    if not call.is_admin and (barred := next((job for job in jobs if job.held_by != uid), None)):
        raise Failure(f"job {barred.id} was held by an admin.", "Only an admin can release it.")
    released = [replace(job, held_by=None, ready=None if ledger.gates.reason(job.group) else now) for job in jobs]
    ledger.commit([Change(job, "release", uid) for job in released])
    return {"changed": len(jobs)}


def _queued(call: Call, verb: str) -> list[Job]:
    jobs = [job for job in call.jobs if job.state == QUEUED]
    if not jobs and call.jobs:
        raise Failure(f"job {call.jobs[0].id} is {call.jobs[0].state}; only a queued job can be {verb}.")
    return jobs
