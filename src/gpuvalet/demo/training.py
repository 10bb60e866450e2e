"""A stand-in for a training script. It picks its GPU as CUDA would, and holds memory on the simulated machine."""

import argparse
import math
import os
import sys
import time

from gpuvalet.probe.simulated import SimulatedMachine
from gpuvalet.settings.home import Home

_STEPS = 3


def train(*, gib: float, utilization_pct: int, seconds: float = math.inf) -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--gib", type=float, default=gib, help="memory to hold on each GPU")
    parser.add_argument("--seconds", type=float, default=seconds)
    parser.add_argument("--lr", type=float, default=0.001)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    folder = Home().simulation
    if folder is None:
        sys.exit("This script runs only inside `gpu demo`.")
    machine = SimulatedMachine(folder)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0")
    indices = [int(word) for word in visible.split(",") if word.isdecimal() and int(word) < machine.count()]
    for index in indices:
        if not machine.claim(index, round(args.gib * 1024), utilization_pct):
            sys.exit(f"CUDA out of memory. Tried to allocate {args.gib:g} GiB.")
    devices = ", ".join(f"cuda:{ordinal}" for ordinal in range(len(indices))) or "the CPU"
    print(f"training on {devices} (CUDA_VISIBLE_DEVICES={visible})", flush=True)
    for _ in range(_STEPS):
        time.sleep(min(args.seconds / _STEPS, 1e6))
    print(f"finished with lr={args.lr:g} seed={args.seed}")
