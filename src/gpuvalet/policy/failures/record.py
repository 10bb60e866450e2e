"""What a job's own record says of its end."""

import re
from dataclasses import replace

from gpuvalet.model.finding import Finding
from gpuvalet.model.job import Job
from gpuvalet.model.run_record import TIME_LIMIT
from gpuvalet.policy.failures.host import LESS_RAM, MORE_TIME
from gpuvalet.policy.failures.scene import Cause


def on_record(job: Job) -> Finding | None:
    """Where gpuvalet itself ended the job or saw what did, the log can only show what followed."""
    if job.reason is None:
        return None
    code, text = job.reason.code, job.reason.text
    if code == TIME_LIMIT:
        return Finding("time_limit", f"It {text}, and was stopped.", MORE_TIME)
    if code == "out_of_ram":
        advice = f"Ask for more with --ram. {LESS_RAM}" if job.request.ram_mib else LESS_RAM
        return Finding("host_oom", f"It {text}.", advice)
    if strayed := re.match(r"stopped because its PID (\d+) used GPU (\d+)", text):
        advice = "Leave CUDA_VISIBLE_DEVICES as the job gets it and count from cuda:0, or choose with --gpu-ids."
        return Finding("wrong_gpu", f"It was {text}.", advice, gpu=int(strayed[2]), pid=int(strayed[1]))
    if text.startswith("stopped because it uses ") and ", and its share is " in text:
        return Finding("over_share", f"It was {text}.", job.reason.advice)
    return None


def one_line(cause: Cause) -> str:
    return f"{cause.headline} ({cause.finding.code})"


def with_cause(job: Job, line: str, finding: Finding) -> Job:
    reason = job.reason and replace(job.reason, text=f"{job.reason.text}: {line}", advice=finding.advice)
    return replace(job, reason=reason, finding=finding)
