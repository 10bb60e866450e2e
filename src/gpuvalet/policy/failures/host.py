"""What the host does to a run: too little RAM, shared memory or time."""

import re

from gpuvalet.model.finding import Finding
from gpuvalet.model.units import format_memory
from gpuvalet.policy.failures.scene import Cause, Clue, Scene, size_in

LESS_RAM = "Use fewer data loader workers, load less at once, or give it more RAM. A larger GPU will not help."
MORE_TIME = "Ask for more with --time, or save checkpoints and resume from them."


def oom_killer(clue: Clue | None, scene: Scene) -> Cause:
    size = size_in(clue.message, "anon-rss: #") if clue else None
    evidence = "It was killed because RAM ran out: the host's, or what its container or job is allowed."
    evidence += f" It had {format_memory(size)}." if size else ""
    return Cause("killed when RAM ran out", Finding("host_oom", evidence, LESS_RAM))


def killed(clue: Clue, scene: Scene) -> Cause:
    if scene.oom_killer_struck:
        return oom_killer(None, scene)
    evidence = (
        "One of its processes got SIGKILL. Unless somebody sent that, it came from the kernel's OOM killer, because "
        "the host's RAM ran out; `journalctl -k -g oom` shows whether it did."
    )
    return Cause("killed, most likely when RAM ran out", Finding("host_oom", evidence, LESS_RAM))


def refused(clue: Clue, scene: Scene) -> Cause:
    size = size_in(clue.message, "to allocate # | allocating #")
    evidence = f"It could not get {format_memory(size) if size else 'enough'} of the host's RAM, not the GPU's memory."
    return Cause("out of the host's RAM", Finding("host_oom", evidence, LESS_RAM))


def shm_too_small(clue: Clue, scene: Scene) -> Cause:
    evidence = (
        "It ran out of shared memory, through which data loaders and NCCL pass tensors. "
        "A container's /dev/shm has only 64 MiB unless it is given more."
    )
    advice = "Give `docker run` --shm-size=8g or --ipc=host. Outside a container, see what fills `df -h /dev/shm`."
    return Cause("/dev/shm is too small", Finding("shm_too_small", evidence, advice))


def time_limit(clue: Clue, scene: Scene) -> Cause:
    limit = re.match(r"gpu:thetimelimitof([\d.dhms]{1,20})is", clue.message)
    evidence = f"It was stopped at its time limit{f' of {limit[1]}' if limit else ''}."
    return Cause("it reached its time limit", Finding("time_limit", evidence, MORE_TIME))
