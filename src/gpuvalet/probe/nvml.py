"""Read GPUs through NVML. Any call here may fail or never return, so only the sampler's child imports this."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Collection

import pynvml

from gpuvalet.probe import causes, host

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from gpuvalet.probe.driver import Reading

MIB = 1 << 20
_UTILIZATION_WINDOW_S = 2
_LAST_PID = 1 << 22

_ABSENT = (causes.NOT_SUPPORTED, causes.TOO_OLD)
_CAUSES = {
    pynvml.NVML_ERROR_NOT_SUPPORTED: causes.NOT_SUPPORTED,
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND: causes.TOO_OLD,
    pynvml.NVML_ERROR_NO_PERMISSION: causes.NO_PERMISSION,
    pynvml.NVML_ERROR_GPU_IS_LOST: causes.LOST,
    pynvml.NVML_ERROR_RESET_REQUIRED: causes.NEEDS_RESET,
    pynvml.NVML_ERROR_UNKNOWN: causes.UNKNOWN_ERROR,
}
_EMPTY_SLOT = (pynvml.NVML_ERROR_NOT_FOUND, pynvml.NVML_ERROR_INVALID_ARGUMENT)  # as NVIDIA's go-nvlib has it
_COMPUTE_MODES = {1: "exclusive", 2: "prohibited", 3: "exclusive"}
_PROCESS_LISTS = {"compute": "Compute", "graphics": "Graphics", "mps": "MPSCompute"}

# The binding raises more than NVMLError: AttributeError is a call that an older binding lacks.
_ERRORS = (pynvml.NVMLError, pynvml.NVMLLibraryMismatchError, UnicodeDecodeError, AttributeError)


class Nvml:
    def __init__(self) -> None:
        self._is_open = False
        self._loads_read_at: dict[int, float] = {}

    def count(self) -> int:
        try:
            if not self._is_open:
                pynvml.nvmlInit()
                self._is_open = True
            return int(pynvml.nvmlDeviceGetCount())
        except _ERRORS as error:
            from gpuvalet.probe.driver_trouble import explain

            raise explain(getattr(error, "value", None), _cause(error)) from None

    def version(self) -> str | None:
        version: str | None = _optional(pynvml.nvmlSystemGetDriverVersion)
        return version

    def read_gpu(self, index: int, into: Reading, extras: Collection[str]) -> None:
        try:
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        except _ERRORS as error:
            into["failure"] = _cause(error)
            return
        mig_mode = _read_device(handle, into, is_instance=False)
        _ask(into, "utilization_pct", lambda: pynvml.nvmlDeviceGetUtilizationRates(handle).gpu)
        _ask(
            into,
            "temperature_c",
            lambda: pynvml.nvmlDeviceGetTemperatureV(handle, pynvml.NVML_TEMPERATURE_GPU),
            lambda: pynvml.nvmlDeviceGetTemperature(handle, pynvml.NVML_TEMPERATURE_GPU),
        )
        _ask(into, "power_w", lambda: pynvml.nvmlDeviceGetPowerUsage(handle) / 1000)
        into["power_limit_w"] = _optional(lambda: pynvml.nvmlDeviceGetEnforcedPowerLimit(handle) / 1000)
        into["display_active"] = bool(_optional(pynvml.nvmlDeviceGetDisplayActive, handle))
        into["compute_mode"] = _COMPUTE_MODES.get(_optional(pynvml.nvmlDeviceGetComputeMode, handle), "default")
        if "fan_and_codecs" in extras:
            into["fan_pct"] = _optional(pynvml.nvmlDeviceGetFanSpeed, handle)
            into["encoder_pct"] = _optional(lambda: pynvml.nvmlDeviceGetEncoderUtilization(handle)[0])
            into["decoder_pct"] = _optional(lambda: pynvml.nvmlDeviceGetDecoderUtilization(handle)[0])
        if "minor" in extras:
            into["minor"] = _optional(pynvml.nvmlDeviceGetMinorNumber, handle)
        if "throttle" in extras:
            reasons = _optional(lambda: pynvml.nvmlDeviceGetCurrentClocksEventReasons(handle))
            into["throttle"] = (
                _optional(lambda: pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(handle))
                if reasons is None
                else reasons
            )
        if "health" in extras:
            into["health"] = _read_health(handle)
        if "process_utilization" in extras:
            # Back to the last reading, so that a burst between two samples is not missed.
            now = time.time()
            since = min(self._loads_read_at.get(index, now), now - _UTILIZATION_WINDOW_S)
            self._loads_read_at[index] = now
            if into.get("processes"):
                _read_process_utilization(handle, into["processes"], since)
        if mig_mode is True:
            _read_instances(handle, into)
        elif isinstance(mig_mode, str) and "utilization_pct" not in into:  # a card in MIG mode has no utilisation
            into.setdefault("failure", f"MIG mode: {mig_mode}")

    def distance(self, first: int, second: int) -> int | None:
        try:
            pair = pynvml.nvmlDeviceGetHandleByIndex(first), pynvml.nvmlDeviceGetHandleByIndex(second)
        except _ERRORS:
            return None
        link = _optional(pynvml.nvmlDeviceGetP2PStatus, *pair, pynvml.NVML_P2P_CAPS_INDEX_NVLINK)
        if link == pynvml.NVML_P2P_STATUS_OK:
            return 0
        level = _optional(pynvml.nvmlDeviceGetTopologyCommonAncestor, *pair)
        return None if level is None else int(level) + 1


def _read_device(handle: object, into: Reading, *, is_instance: bool) -> bool | str:
    """Read what cards and MIG instances have in common. Returns whether MIG is on, or why that is unknown."""
    _ask(into, "uuid", lambda: pynvml.nvmlDeviceGetUUID(handle))
    _ask(into, "name", lambda: pynvml.nvmlDeviceGetName(handle))
    mig_mode = False if is_instance else _mig_mode(handle)
    _read_memory(handle, into)
    list_failure = _read_processes(handle, into)
    # Memory is read on both sides of the list, and the fuller reading kept. Otherwise a process that allocates
    # or frees in between would be missing from one of the two, and its memory promised twice.
    if into.get("processes"):
        _read_memory(handle, into)
    if mig_mode is not True:  # the instances speak for such a card, whose own figures need privileges
        if cause := into["unknown"].get("memory"):
            into.setdefault("failure", f"memory: {cause}")
        elif list_failure:
            into.setdefault("failure", f"processes: {list_failure}")
    return mig_mode


def _mig_mode(handle: object) -> bool | str:
    try:
        return bool(pynvml.nvmlDeviceGetMigMode(handle)[0])
    except _ERRORS as error:
        return False if _cause(error) in _ABSENT else _cause(error)


def _read_memory(handle: object, into: Reading) -> None:
    try:
        memory = _first(
            lambda: pynvml.nvmlDeviceGetMemoryInfo(handle, version=pynvml.nvmlMemory_v2),
            lambda: pynvml.nvmlDeviceGetMemoryInfo(handle),
        )
    except _ERRORS as error:
        _do_without_memory(handle, into, _cause(error))
        return
    # Some drivers do answer for a GB10, with zeros or with the host's RAM, where the page cache counts as used.
    if not memory.total or "GB10" in into.get("name", "").split():
        _do_without_memory(handle, into, causes.NOT_SUPPORTED)
    elif memory.used // MIB >= into.get("memory_used_mib", 0):
        has_reserve = hasattr(memory, "reserved")
        into.update(
            memory_total_mib=memory.total // MIB,
            memory_used_mib=memory.used // MIB,
            memory_free_mib=memory.free // MIB,
            memory_reserved_mib=-(-memory.reserved // MIB) if has_reserve else None,
            reserve_in_used=not has_reserve,
        )


def _do_without_memory(handle: object, into: Reading, cause: str) -> None:
    if cause == causes.NOT_SUPPORTED and _is_integrated(handle, into) and (shared := host.memory_mib()):
        total, free = shared
        into.update(memory_total_mib=total, memory_used_mib=total - free, memory_free_mib=free, unified_memory=True)
    else:
        _note(into, "memory", cause)


def _is_integrated(handle: object, into: Reading) -> bool:
    if any(word in into.get("name", "") for word in causes.INTEGRATED_NAMES):
        return True
    return tuple(_optional(pynvml.nvmlDeviceGetCudaComputeCapability, handle) or ()) in causes.INTEGRATED_CAPABILITIES


def _read_processes(handle: object, into: Reading) -> str | None:
    """Merge the three lists by PID. Returns the cause when a list that the GPU should have is withheld."""
    by_pid: dict[int, Reading] = {}
    refusals = {}
    for kind, word in _PROCESS_LISTS.items():
        try:
            entries = _list_processes(handle, word)
        except _ERRORS as error:
            refusals[kind] = _cause(error)
            continue
        for entry in entries:
            size = None if entry.usedGpuMemory is None else entry.usedGpuMemory // MIB
            process = by_pid.setdefault(entry.pid, {"pid": entry.pid, "kind": kind, "memory_mib": size})
            if size is not None:
                process["memory_mib"] = max(size, process["memory_mib"] or 0)
            if kind == "mps":
                process["kind"] = kind
            elif kind != process["kind"]:
                process["kind"] = "compute+graphics"
    if by_pid or "compute" not in refusals:
        into["processes"] = list(by_pid.values())
    if cause := refusals.get("compute"):
        _note(into, "processes", cause)
    return None if cause in _ABSENT else cause


def _list_processes(handle: object, word: str) -> Any:
    name = f"nvmlDeviceGet{word}RunningProcesses"
    with contextlib.suppress(*_ERRORS):
        entries = getattr(pynvml, f"{name}_v3")(handle)
        # Drivers 535.43 to 535.86 write longer entries than the binding reads. The second then has PID 0.
        if all(0 < entry.pid <= _LAST_PID for entry in entries[1:2]):
            return entries
    return getattr(pynvml, f"{name}_v2")(handle)


def _read_process_utilization(handle: object, processes: list[Reading], since: float) -> None:
    try:
        samples = pynvml.nvmlDeviceGetProcessUtilization(handle, int(since * 1e6))
    except _ERRORS as error:
        if getattr(error, "value", None) != pynvml.NVML_ERROR_NOT_FOUND:  # which means that none of them worked
            return
        samples = []
    loads: dict[int, list[int]] = {}
    for sample in samples:
        loads.setdefault(sample.pid, []).append(max(sample.smUtil, sample.encUtil, sample.decUtil))
    for process in processes:
        if own := [load for load in loads.get(process["pid"], [0]) if load <= 100]:  # some drivers give garbage
            process["utilization_pct"] = -(-sum(own) // len(own))  # rounded up: a little is not none


def _read_health(handle: object) -> Reading:
    cuda = _optional(pynvml.nvmlSystemGetCudaDriverVersion)
    persistence = _optional(pynvml.nvmlDeviceGetPersistenceMode, handle)
    health = {
        "cuda": (cuda // 1000, cuda % 1000 // 10) if cuda else None,
        "capability": _optional(pynvml.nvmlDeviceGetCudaComputeCapability, handle),
        "is_persistent": None if persistence is None else bool(persistence),
    }
    for kind, field in enumerate(("ecc_corrected", "ecc_uncorrected")):
        health[field] = _optional(pynvml.nvmlDeviceGetTotalEccErrors, handle, kind, pynvml.NVML_VOLATILE_ECC)
    if rows := _optional(pynvml.nvmlDeviceGetRemappedRows, handle):  # Ampere and later
        health.update(repaired=rows[0] + rows[1], repair_is_pending=bool(rows[2]), repair_has_failed=bool(rows[3]))
    elif (pending := _optional(pynvml.nvmlDeviceGetRetiredPagesPendingStatus, handle)) is not None:
        pages = [_optional(pynvml.nvmlDeviceGetRetiredPages, handle, cause) for cause in (0, 1)]
        health.update(repaired=None if None in pages else sum(map(len, pages)), repair_is_pending=bool(pending))
    return health


def _read_instances(handle: object, into: Reading) -> None:
    instances = []
    for slot in range(_optional(pynvml.nvmlDeviceGetMaxMigDeviceCount, handle) or 0):
        instance: Reading = {"index": into["index"], "mig": slot, "unknown": {}}
        try:
            _read_device(pynvml.nvmlDeviceGetMigDeviceHandleByIndex(handle, slot), instance, is_instance=True)
        except pynvml.NVMLError as error:
            if error.value in _EMPTY_SLOT:
                continue
            instance["failure"] = _cause(error)
        for process in instance.get("processes", ()):
            process["mig"] = slot
        instances.append(instance)
    into["instances"] = instances
    if into["unknown"].get("utilization_pct") == causes.NOT_SUPPORTED:
        del into["unknown"]["utilization_pct"]
    if instances:
        into["processes"] = [process for instance in instances for process in instance.get("processes", ())]
        into["unknown"].pop("processes", None)
    else:
        into.setdefault("failure", causes.NO_INSTANCE)


def _ask(into: Reading, field: str, *queries: Callable[[], Any]) -> None:
    try:
        into[field] = _first(*queries)
    except _ERRORS as error:
        _note(into, field, _cause(error))


def _note(into: Reading, field: str, cause: str) -> None:
    into["unknown"][field] = cause
    if cause in (causes.LOST, causes.NEEDS_RESET):
        into["failure"] = cause


def _first(*queries: Callable[[], Any]) -> Any:
    """The answer of the first query that works; they go from the newest call to the oldest."""
    for query in queries[:-1]:
        with contextlib.suppress(*_ERRORS):
            return query()
    return queries[-1]()


def _optional(query: Callable[..., Any], *arguments: object) -> Any:
    try:
        return query(*arguments)
    except _ERRORS:
        return None


def _cause(error: Exception) -> str:
    if isinstance(error, UnicodeDecodeError):
        return "not valid UTF-8"
    if isinstance(error, pynvml.NVMLError):
        return _CAUSES.get(error.value) or str(error).lower()
    return causes.TOO_OLD
