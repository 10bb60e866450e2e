"""Where is the memory going?"""

from collections.abc import Iterator

from gpuvalet.model.finding import Finding
from gpuvalet.model.run_facts import Surroundings
from gpuvalet.model.snapshot import Gpu, Process
from gpuvalet.model.units import format_duration, format_memory, listed
from gpuvalet.policy.diagnosis import series
from gpuvalet.policy.diagnosis.case import Case, Run, Series, title_of
from gpuvalet.policy.kernels import conduct
from gpuvalet.policy.occupancy import holders
from gpuvalet.policy.services.holdings import key_of

_LEAST_LEAK_MIB = 12
_LEAK_SPANS_S = (180, 1800, 6 * 3600)  # a fast leak shows in the first, one that grows by the epoch in the last
_HARMLESS_S = 14 * 86400
_HIGH_SHARE = 0.9
_RESTING_CORES, _RESTING_BYTES_PER_S = 0.05, 100 << 10


def leak(case: Case, run: Run) -> Iterator[Finding]:
    for gpu, process in run.places:
        free_mib = next((part.memory_free_mib for part in gpu.devices if part.mig == process.mig), None)
        for span_s in _LEAK_SPANS_S:
            sizes = _sizes(case, gpu, process, span_s)
            rate = series.steady_growth(sizes, _LEAST_LEAK_MIB)
            if rate and (free_mib or 0) / rate < _HARMLESS_S:
                pace = (
                    f"{format_memory(rate * 60)} a minute"
                    if rate * 60 >= 10
                    else f"{format_memory(rate * 3600)} an hour"
                )
                left = "" if free_mib is None else f" At that rate it runs out in {format_duration(free_mib / rate)}."
                evidence = (
                    f"{title_of(process)} grew by {format_memory(sizes[-1][1] - sizes[0][1])} to "
                    f"{format_memory(sizes[-1][1])} on {gpu.label} in {series.span(sizes)}, a steady {pace}.{left}"
                )
                advice = (
                    "Look for tensors kept from step to step, such as a loss that is summed without .item(), "
                    "and for evaluation without torch.no_grad(). Save a checkpoint before then."
                )
                yield run.finding("leak", evidence, advice, gpu, process.pid)
                break


def over_share(case: Case, run: Run) -> Iterator[Finding]:
    if run.job and (fault := conduct.fault_of_job(run.job, case.snapshot)):
        evidence = f"job {run.job.id} is over its share: {fault}."
        yield run.finding(conduct.OVER_SHARE, evidence, conduct.MORE_MEMORY)


def memory_high(case: Case) -> Iterator[Finding]:
    surroundings = {**case.bystanders, **{pid: each for run in case.runs for pid, each in run.surroundings.items()}}
    for device in _devices(case):
        used_mib, total_mib = device.memory_used_mib, device.memory_total_mib
        if used_mib is None or not total_mib or used_mib <= _HIGH_SHARE * total_mib:
            continue
        largest = sorted(holders(device), key=lambda process: -(process.memory_mib or 0))
        if any(surroundings.get(process.pid, Surroundings()).preallocator for process in largest[:1]):
            continue
        who = [f"{title_of(each)} has {format_memory(each.memory_mib)}" for each in largest[:3]]
        evidence = (
            f"{device.label} is {used_mib / total_mib:.0%} full, with {format_memory(device.memory_free_mib)} free"
            + (f": {listed(who)}." if who else ".")
        )
        advice = (
            "One larger batch may not fit. Lower the batch size, or use mixed precision or gradient checkpointing."
            if largest
            else f"No process is listed for it. `gpu free {device.index} --dry-run` looks for what holds it."
        )
        pid, job = (largest[0].pid, largest[0].job) if largest else (None, None)
        yield Finding("memory_high", evidence, advice, device.index, pid, job)


def idle_holder(case: Case, run: Run) -> Iterator[Finding]:
    effort, loads = run.effort, [case.load(run, gpu) for gpu in run.cards]
    if run.is_server or case.is_starting(run):
        return
    if not effort or not loads or not all(series.stays_within(load, 0, 0) for load in loads):
        return
    # A card's reading is of a moment; a process's own covers the time since the last sample.
    if any(
        use.utilization_pct
        for gpu in run.cards
        for _, card in case.history(gpu)
        for use in card.uses
        if use[:2] in run.keys
    ):
        return
    if effort.cores > _RESTING_CORES or effort.blocked_share or (effort.io_bytes_per_s or 0) > _RESTING_BYTES_PER_S:
        return
    if any(len({size for _, size in _sizes(case, *place, 10, skips_start=False)}) > 1 for place in run.places):
        return
    sizes = [process.memory_mib for _, process in run.places if process.memory_mib is not None]
    watched_s = loads[0][-1][0] - loads[0][0][0]
    how_long = (
        f"for {format_duration(run.lead.idle_s)}"
        if (run.lead.idle_s or 0) > watched_s
        else f"in the last {series.span(loads[0])}"
    )
    size = format_memory(sum(sizes)) if sizes else "memory"
    evidence = (
        f"{run.title} of {run.lead.user or 'an unknown user'} holds {size} on "
        f"{listed(gpu.label for gpu in run.cards)}, has done nothing there {how_long}, and uses no CPU."
    )
    advice = (
        f"If it is done with, its owner or an admin can `gpu kill {run.lead.pid}`. "
        "If it should be working, `py-spy dump` shows where it waits."
    )
    yield run.finding("idle_holder", evidence, advice, run.cards[0])


def _devices(case: Case) -> list[Gpu]:
    """Another MIG instance of its card is nothing to a run."""
    asked = {(gpu.index, process.mig) for run in case.runs for gpu, process in run.places}
    every = (part for gpu in case.cards for part in gpu.devices)
    return [part for part in every if case.is_whole_machine or (part.index, part.mig) in asked]


def _sizes(case: Case, gpu: Gpu, process: Process, span_s: float, *, skips_start: bool = True) -> Series:
    since = case.settled_at(process) if skips_start else 0
    return [
        (time, use.memory_mib)
        for time, card in case.history(gpu, span_s)
        for use in card.uses
        if time >= since and use[:2] == key_of(process) and use.memory_mib is not None
    ]
