"""A process's CUDA variables, and whether its framework takes a whole card by design."""

import re

from gpuvalet.model.run_facts import Surroundings
from gpuvalet.model.snapshot import Process
from gpuvalet.model.variables import KERNEL
from gpuvalet.probe import procfs

_MAX_MAPS_BYTES = 8 << 20
_MOST_ANCESTORS = 3
_SERVERS = {
    "vllm": "vLLM",
    "sglang": "SGLang",
    "text-generation": "TGI",
    "trtllm": "TensorRT-LLM",
    "lmdeploy": "LMDeploy",
}
# By a word of its command line or a library that it has loaded; and the setting that makes it grow instead.
_FRAMEWORKS = (
    ("JAX", r"\bjax(lib)?\b|\bjax_|_jax\b", b"/jaxlib/", ("XLA_PYTHON_CLIENT_PREALLOCATE", "false")),
    ("TensorFlow", r"tensorflow", b"libtensorflow_", ("TF_FORCE_GPU_ALLOW_GROWTH", "true")),
)


def surroundings_of(process: Process) -> Surroundings:
    stat = None if process.hidden else procfs.stat(process.pid)
    if stat is None or stat.state == "D":  # these reads could block
        return Surroundings(preallocator=_preallocator(process, {}, may_read=False))
    switches = [switch for *_, (switch, _) in _FRAMEWORKS]
    variables = procfs.environment(
        process.pid, "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "SLURM_JOB_ID", KERNEL, *switches
    )
    # A process that gives itself a title overwrites its environment with it.
    is_intact = bool(re.match(rb"[\w.%-]+=", procfs.read(process.pid, "environ") or b""))
    return Surroundings(
        is_known=is_intact and "SLURM_JOB_ID" not in variables,  # Slurm can fence a job's GPUs, and count them from 0
        visible_devices=variables.get("CUDA_VISIBLE_DEVICES"),
        device_order=variables.get("CUDA_DEVICE_ORDER"),
        is_in_kernel=KERNEL in variables,
        preallocator=_preallocator(process, variables, may_read=True),
    )


def _preallocator(process: Process, variables: dict[str, str], *, may_read: bool) -> str | None:
    own = " ".join([*process.argv, process.container or "", process.unit or "", process.service or ""]).lower()
    above = [" ".join(procfs.argv(pid)[:3]) for pid, _ in process.lineage[1 : _MOST_ANCESTORS + 1] if may_read]
    loaded = _loaded(process.pid) if may_read else b""
    for word, name in _SERVERS.items():
        if (
            word in own
            or any(word in line.lower() for line in above if " -c" not in line)
            or f"/{word}/".encode() in loaded
        ):
            return name
    for name, pattern, library, (switch, grows) in _FRAMEWORKS:
        # PyTorch programs often load TensorFlow for TensorBoard alone.
        is_loaded = library in loaded and b"libtorch_cuda" not in loaded
        if (is_loaded or re.search(pattern, own)) and variables.get(switch, "").lower() != grows:
            return name
    return None


def _loaded(pid: int) -> bytes:
    try:
        with open(f"/proc/{pid}/maps", "rb") as maps:
            return maps.read(_MAX_MAPS_BYTES)
    except OSError:
        return b""
