"""The child process of ``keel bench``: times workloads on one device, and prints a line of JSON for each."""

import gc
import importlib
import json
import statistics
import sys
import time

import torch

from .catalogue import WORKLOADS, Setup, Step
from .linalg import LINALG

SECONDS = 1.5  # warming up takes at most this long, and timing at least this long
CLOCK_SECONDS = 0.5  # the shortest warm-up: an idle GPU takes about this long to raise its clock
WARM_UPS, FEWEST_RUNS, MOST_RUNS = 3, 3, 50


def _time(step: Step) -> float:
    start = time.perf_counter()
    result = step().detach()
    result[(0,) * result.dim()].item()  # reading an element waits for the work, in the same way on every device
    return time.perf_counter() - start


def measure(step: Step, is_ragged: bool = False) -> dict[str, float]:
    """Where shapes change, the mean counts the steps that stall on a new one."""
    average = statistics.mean if is_ragged else statistics.median
    first = _time(step)
    warm_ups: list[float] = []
    while (len(warm_ups) < WARM_UPS or sum(warm_ups) < CLOCK_SECONDS) and sum(warm_ups) < SECONDS:
        warm_ups.append(_time(step))
    runs: list[float] = []
    while len(runs) < FEWEST_RUNS or (len(runs) < MOST_RUNS and sum(runs) < SECONDS):
        runs.append(_time(step))
    return {"ms": round(average(runs) * 1e3, 4), "first_ms": round(first * 1e3, 1), "runs": len(runs)}


def main() -> None:
    setup = Setup(**json.loads(sys.argv[1]))
    if setup.device.startswith("keel"):
        importlib.import_module("torch_keel")
    torch.backends.cudnn.allow_tf32 = setup.tf32 or setup.defaults
    torch.set_float32_matmul_precision("high" if setup.tf32 else "highest")
    for name in sys.argv[2:]:
        torch.manual_seed(0)
        if setup.compile:
            torch.compiler.reset()
        try:
            line = json.dumps(measure((WORKLOADS | LINALG)[name](setup), name.endswith("ragged")))
        except Exception as error:
            line = json.dumps({"error": f"{type(error).__name__}: {error}".splitlines()[0]})
        print(line, flush=True)
        gc.collect()
