"""The options and the script with which a request goes to sbatch."""

from __future__ import annotations

import math
import shlex
from collections.abc import Sequence

from gpuvalet.model.cluster import Cluster
from gpuvalet.model.errors import BadInput
from gpuvalet.model.job import Request
from gpuvalet.model.units import format_exact_duration, listed

MAX_SCRIPT_BYTES = 4 << 20  # Slurm's own default
COMMENT = "gpuvalet:"
RESTARTED = "gpu: Slurm has started this job again"  # in the log, where it outdates how the last try ended
_LOW_NICE = 10_000
# These would part a job from its log or its record, or set a second time what an option of ours does.
_OURS = {
    "array": "--each", "chdir": "slurm.folder", "comment": None, "cpus-per-task": "--cpus", "dependency": "--after",
    "error": "slurm.logs", "job-name": "--name", "mem": "--ram", "output": "slurm.logs", "time": "--time",
    "wait": "`gpu wait`", "wrap": None, "clusters": None, "test-only": "--dry-run",
    "quiet": None, "help": None, "usage": None, "version": None,
}  # fmt: skip
# sbatch's variables that would do the same, and that no option of ours overrides.
IGNORED_VARIABLES = (
    "SBATCH_ARRAY_INX", "SBATCH_CLUSTERS", "SLURM_CLUSTERS", "SBATCH_ERROR", "SBATCH_WAIT", "SBATCH_GRES",
    "SBATCH_GPUS", "SBATCH_GPUS_PER_NODE", "SBATCH_GPUS_PER_SOCKET", "SBATCH_GPUS_PER_TASK", "SBATCH_TRES_PER_TASK",
)  # fmt: skip


def refuse_what_is_lost(request: Request, options: Sequence[str]) -> None:
    lost = {
        "--mem": (request.shares, "it gives whole GPUs"),
        "--gpu-ids": (request.gpu_ids, "it chooses the GPUs"),
        "--priority high": (request.priority == "high", "the cluster's admins set priorities"),
        "--no-wait": (not request.wait, "a batch job always queues"),
        "--cpu-fallback": (request.cpu_fallback, "a request has one shape"),
        "--preemptible": (request.preemptible, "a partition or a QOS decides that"),
        "--retries": (request.retries, "it does not run a failed job again"),
        "a fraction in --cpus": (request.cpus and request.cpus % 1, "it gives whole cores"),
    }
    if found := [f"{name} ({why})" for name, (is_asked, why) in lost.items() if is_asked]:
        raise BadInput(f"Slurm cannot express {listed(found)}.", "Leave that out, or submit it here, without --on.")
    for given in (option.removeprefix("--").partition("=")[0] for option in options):
        if name := next((name for name in _OURS if name.startswith(given)), None):  # sbatch takes abbreviations
            raise BadInput(f"sbatch's --{name} cannot be passed on.", f"Use {_OURS[name]}." if _OURS[name] else "")


def options_for(
    request: Request, cluster: Cluster, name: str, tasks: int, after: Sequence[str], *, hold: bool, now: float
) -> list[str]:
    """`after` are Slurm's names of jobs. Later options win, so the cluster's own come last."""
    options = {
        "job-name": "".join(char if char.isprintable() else " " for char in name)[:100],
        "nodes": 1,
        "ntasks": 1,
        "gres": request.gpus and ":".join(filter(None, ("gpu", cluster.gpu_type, str(request.gpus)))),
        "cpus-per-task": request.cpus and int(request.cpus),
        "mem": request.ram_mib and f"{request.ram_mib}M",
        "time": request.time_s and _minutes(request.time_s),
        "array": tasks > 1 and f"0-{tasks - 1}",
        "dependency": after and f"afterok:{':'.join(after)}",
        "kill-on-invalid-dep": after and "yes",
        "begin": request.at and request.at > now and f"now+{math.ceil(request.at - now)}",  # its time zone may differ
        "nice": request.priority == "low" and _LOW_NICE,
        "partition": cluster.partition,
        "account": cluster.account,
        "open-mode": "append",
    }
    return [*(f"--{key}={value}" for key, value in options.items() if value), *["--hold"] * hold, *cluster.options]


def notes_on(request: Request) -> list[str]:
    if request.time_s and request.time_s % 60:
        return [f"Slurm counts in minutes, so the time limit is {format_exact_duration(_minutes(request.time_s) * 60)}"]
    return []


def _minutes(seconds: float) -> int:
    return math.ceil(seconds / 60)


def script_for(commands: Sequence[Sequence[str]]) -> str:
    """It takes the folder of the records. A task's record outlives Slurm's memory of it.

    Slurm signals the script alone, which passes that on, so that the command can save its work. A variable that is
    set before the command starts has a prefix, or it would replace one of the user's.
    """
    lines = [f"    {task}) exec -- {' '.join(map(_word, command))} ;;" for task, command in enumerate(commands)]
    script = f"""#!/bin/bash
_gv_task={"$SLURM_ARRAY_TASK_ID" if len(commands) > 1 else 0}
_gv_began="$(date +%s) ${{SLURMD_NODENAME:--}} ${{SLURM_JOB_GPUS:--}}"
_gv_cr=$(printf '\\r')
[ ! -e "$1/$_gv_task.run" ] || echo '{RESTARTED}'
echo "$_gv_began" >"$1/$_gv_task.run"
export PYTHONUNBUFFERED="${{PYTHONUNBUFFERED-1}}"
set -m
(
  case $_gv_task in
{chr(10).join(lines)}
  esac
) &
set +m
child=$! stopped=
trap 'stopped=" stopped"; kill -TERM -- -$child' TERM
for signal in HUP INT USR1 USR2; do trap "kill -$signal -- -$child" $signal; done
exec 2>/dev/null  # or bash would tell of a killed command with the text of every task
while wait $child; code=$?; kill -0 $child 2>/dev/null; do :; done
wait $child 2>/dev/null; last=$?; [ $last = 127 ] || code=$last
echo "$_gv_began $(date +%s) $code$stopped" >"$1/$_gv_task.run"
exit $code
"""
    if len(script.encode(errors="replace")) > MAX_SCRIPT_BYTES:
        raise BadInput(f"the commands are over Slurm's limit of {MAX_SCRIPT_BYTES >> 20} MiB.", "Submit them in parts.")
    return script


def _word(word: str) -> str:
    """sbatch refuses a script that has a DOS line break in it."""
    return '"$_gv_cr"'.join(map(shlex.quote, word.split("\r")))
