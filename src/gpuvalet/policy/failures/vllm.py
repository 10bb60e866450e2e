"""vLLM, which checks its memory as it starts."""

import math
import re

from gpuvalet.policy.failures.scene import Cause, Clue, Scene, size_in
from gpuvalet.policy.failures.shortage import NEIGHBOUR_MIB, Shortage, judge, too_big
from gpuvalet.policy.failures.transcript import pattern

_NUMBER = r"(\d{1,6}(?:\.\d{1,20})?)"
START_REFUSED = rf"free memory on device (?:cuda:(\d{{1,3}}))? \({_NUMBER}/{_NUMBER} gib\) on startup is less"
_DESIRED = pattern(rf"utilization \({_NUMBER}, {_NUMBER} gib")
_LARGER = "raise --gpu-memory-utilization, use a quantised model, or spread it with --tensor-parallel-size."


def start_refused(clue: Clue, scene: Scene) -> Cause:
    ordinal, free, total = clue.found[1], float(clue.found[2]) * 1024, float(clue.found[3]) * 1024
    desired = _DESIRED.search(clue.message)
    lower = f"--gpu-memory-utilization {math.floor(100 * free / (total or 1)) / 100:g}"
    shortage = Shortage(
        "vLLM",
        ordinal=int(ordinal) if ordinal else None,
        asked=float(desired[2]) * 1024 if desired else None,
        total=total,
        free=free,
        others=total - free,
        if_too_big=f"Ask for less of the card, with {lower}.",
        if_crowded=f"Or start vLLM with {lower}, if the model fits in that.",
    )
    return judge(shortage, scene) if total - free > NEIGHBOUR_MIB else too_big(shortage, scene)


def cache_too_small(clue: Clue, scene: Scene) -> Cause:
    text = clue.message
    length = re.search(r"maxseqlen\((\d{1,9})\)", text)
    fits = re.search(r"(?:storedinkvcache\(|maximummodellengthis)(\d{1,9})", text)
    needed, left = size_in(text, "# kv cache is needed"), size_in(text, r"kv cache memory \(#")
    remark = "After the weights, nothing was left for the KV cache."
    if length and needed is not None and left is not None:
        remark = (
            f"A request of {length[1]} tokens needs {needed / 1024:g} GiB of KV cache; {left / 1024:g} GiB was left."
        )
    elif length and fits:
        remark = f"A request may have {length[1]} tokens, and the KV cache had room for {fits[1]}."
    advice = f"Start it with --max-model-len {fits[1]}; or " if fits else "Lower --max-model-len, "
    return too_big(Shortage("vLLM", remark=remark, if_too_big=advice + _LARGER), scene)
