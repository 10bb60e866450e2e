"""What CUDA itself refuses."""

import re

from gpuvalet.model.finding import Finding
from gpuvalet.model.units import listed, plural
from gpuvalet.policy.failures.scene import Cause, Clue, Scene
from gpuvalet.policy.failures.shortage import Shortage, judge


def out_of_memory(clue: Clue, scene: Scene) -> Cause:
    remark = "With no sizes given, it often means that there was no room even for a context."
    return judge(Shortage("CUDA", remark=remark), scene)


def invalid_device(clue: Clue, scene: Scene) -> Cause:
    numbers = re.search(r"device(\d{1,3})buttorch.cuda.device_count\(\)is(\d{1,3})", clue.message)
    asked = f"cuda:{numbers[1]}" if numbers else "a GPU number"
    evidence = f"It asked for {asked} that it does not have."
    advice = "Count from cuda:0, whatever the card's number: with CUDA_VISIBLE_DEVICES=3, GPU 3 is cuda:0."
    if scene.job and scene.job.grants:
        mapping = listed(f"{grant.label} is cuda:{ordinal}" for ordinal, grant in enumerate(scene.job.grants))
        evidence += f" It was granted {plural(len(scene.job.grants), 'GPU')}: {mapping}."
        advice = "Count from cuda:0 and leave CUDA_VISIBLE_DEVICES alone, or ask for more with --gpus."
    elif scene.job:
        evidence, advice = f"{evidence} It was granted no GPU.", "Ask for one with --gpus 1."
    elif numbers:
        evidence += f" It sees {plural(int(numbers[2]), 'GPU')}."
    advice += " Start at most one process for each GPU, and load a checkpoint with map_location."
    return Cause(f"it asked for {asked} that it does not have", Finding("invalid_device", evidence, advice))


def no_device(clue: Clue, scene: Scene) -> Cause:
    evidence = "CUDA showed it no GPU at all."
    advice = (
        "Check that CUDA_VISIBLE_DEVICES names a GPU that exists and that a container has --gpus; see `gpu doctor`."
    )
    if scene.job and not scene.job.grants:
        evidence, advice = "It needs a GPU, and was granted none.", "Ask for one with --gpus 1, without --cpu-fallback."
    return Cause("it saw no GPU", Finding("invalid_device", evidence, advice))


def driver_too_old(clue: Clue, scene: Scene) -> Cause:
    evidence, build = "The program was built for a newer CUDA than the driver can run.", "an older CUDA"
    if found := re.search(r"foundversion(\d{4,5})", clue.message):
        version = f"{int(found[1]) // 1000}.{int(found[1]) % 1000 // 10}"
        evidence += f" The driver goes up to CUDA {version} (version {found[1]})."
        build = f"CUDA {version} or older"
    elif found := re.search(r"cuda>=(\d{1,2}\.\d{1,2})", clue.message):
        evidence += f" Its image needs CUDA {found[1]}."
    advice = f"Install a build for {build}, or have the driver upgraded. `gpu doctor` compares the two."
    return Cause("the driver is too old for its CUDA", Finding("driver_too_old", evidence, advice))
