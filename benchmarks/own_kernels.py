"""Times the kernels in examples/ on Keel, or the same RMS norm in Triton. Run it once for each device.

    python benchmarks/own_kernels.py keel|cuda [--shrink N]

A time is the median of five batches of calls, divided by the calls, after warming up for long enough to be tuned.
Triton's is the better of four and eight warps.
"""

import argparse
import importlib
import runpy
import statistics
import time
from functools import partial
from pathlib import Path

import torch

EXAMPLES = Path(__file__).parents[1] / "examples"
NORMS = [(16384, 4096, torch.float32), (16384, 4096, torch.bfloat16), (65536, 1024, torch.float16)]


def keel_launches(out, scales, x, weight, grad):
    example = runpy.run_path(str(EXAMPLES / "rms_norm.py"))
    forward = partial(example["normalize"], out, scales, x, weight, 1e-6, grid=len(x))
    return [forward], [partial(example["gradient"], out, grad, x, weight, scales, grid=len(x))]


def microseconds(function, calls=50, warm_seconds=0.1, host_alone=False):
    function()
    torch.accelerator.synchronize()
    times, warm_at = [], time.perf_counter() + warm_seconds
    while len(times) < 5:
        start = time.perf_counter()
        for _ in range(calls):
            function()
        launched = time.perf_counter()
        torch.accelerator.synchronize()
        times += [(launched if host_alone else time.perf_counter()) - start] * (start > warm_at)
    return statistics.median(times) / calls * 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("device", choices=["keel", "cuda"])
    parser.add_argument("--shrink", type=int, default=1, help="divide the rows and the scan's length by this")
    options = parser.parse_args()
    on_keel = options.device == "keel"
    scan = runpy.run_path(str(EXAMPLES / "selective_scan.py")) if on_keel else None

    def norms(rows, size, dtype):
        x, grad = torch.randn(2, rows, size, device=options.device).to(dtype)
        make = keel_launches if on_keel else importlib.import_module("triton_norm").launches
        return make(torch.empty_like(x), torch.ones(rows, device=x.device), x, x[0].clone(), grad)

    for rows, size, dtype in NORMS:
        for name, ways in zip(("norm", "gradient"), norms(rows // options.shrink, size, dtype)):
            best = min(microseconds(way, warm_seconds=1 if on_keel else 0.1) for way in ways)
            print(f"{name} of {rows // options.shrink} x {size} {dtype}: {best:.0f} us", flush=True)
    (launch, *_), _ = norms(4, 128, torch.float32)
    print(f"host time of a launch: {microseconds(launch, 1000, host_alone=True):.1f} us")
    if scan:
        given = scan["operands"](4, 1024 // options.shrink, 256, 16)
        for name in "selective_scan", "loop_in_pytorch":
            print(f"{name}: {microseconds(partial(scan[name], *given), 1) / 1e3:.2f} ms")


if __name__ == "__main__":
    main()
