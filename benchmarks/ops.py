"""Times common ops at large sizes on Keel and on another device, each in a process of its own.

    python benchmarks/ops.py [--beside cuda] [--shrink N] [op ...]

A time is the best of three batches of calls, divided by the calls, with the device idle at both ends. float32 means
full precision on both sides. A ratio above 1 means that Keel is faster. The ops marked for growth run again at ten
times the size, where they should take little more than ten times as long, unless outgrowing a cache
slows the other device as much.
"""

import argparse
import importlib
import json
import os
import statistics
import sys
import time

import torch
import torch.nn.functional as F

WARM_SECONDS, BATCH_SECONDS = 0.3, 0.03
LEAST_MEAN, LEAST_RATIO, MOST_GROWTH = 0.6, 0.1, 1.5
LONG, SIDE = 2**26, 8192


class Maker:
    """Inputs on a device, with their first axis scaled."""

    def __init__(self, device, scale):
        self.device, self.scale = device, scale

    def size(self, n):
        return max(1, round(n * self.scale))

    def fixed(self, *shape, dtype=torch.float32):
        return torch.randn(shape, device=self.device, dtype=dtype)

    def __call__(self, first, *rest, dtype=torch.float32):
        return self.fixed(self.size(first), *rest, dtype=dtype)

    def indices(self, limit, first, *rest):
        return torch.randint(limit, (self.size(first), *rest), device=self.device)


def gradient_of(function, *inputs):
    leaves = [x.requires_grad_() for x in inputs if x.is_floating_point()]
    result = function(*inputs)
    seed = torch.randn_like(result)
    return (lambda: torch.autograd.grad(result, leaves, seed, retain_graph=True),)


def bilinear(x):
    return F.interpolate(x, scale_factor=2, mode="bilinear")


def batch_norm(x):
    return F.batch_norm(x, None, None, training=True)


# Each gives a function and its arguments.
OPS = {
    "add": lambda m: (torch.add, m(LONG), m(LONG)),
    "add, broadcast": lambda m: (torch.add, m(SIDE, SIDE), m.fixed(SIDE)),
    "mul, float16": lambda m: (torch.mul, m(LONG, dtype=torch.half), m(LONG, dtype=torch.half)),
    "exp": lambda m: (torch.exp, m(LONG)),
    "sin": lambda m: (torch.sin, m(LONG)),
    "gelu": lambda m: (F.gelu, m(LONG)),
    "pow": lambda m: (torch.pow, m(LONG).abs(), 1.7),
    "where": lambda m: (torch.where, m(LONG) > 0, m(LONG), m(LONG)),
    "to bfloat16": lambda m: (torch.Tensor.bfloat16, m(LONG)),
    "transposed copy": lambda m: (torch.Tensor.contiguous, m(SIDE, SIDE).t()),
    "cat": lambda m: (torch.cat, [m(SIDE, 2048) for _ in range(4)], 1),
    "randn": lambda m: (torch.randn_like, m(LONG)),
    "dropout": lambda m: (F.dropout, m(LONG), 0.1),
    "sum": lambda m: (torch.sum, m(LONG)),
    "sum of rows": lambda m: (torch.sum, m(SIDE, SIDE), 1),
    "sum of columns": lambda m: (torch.sum, m(SIDE, SIDE), 0),
    "argmax": lambda m: (torch.argmax, m(SIDE, SIDE), 1),
    "var": lambda m: (torch.var, m(SIDE, SIDE), 1),
    "cumsum": lambda m: (torch.cumsum, m(LONG // 4), 0),
    "cumsum of rows": lambda m: (torch.cumsum, m(SIDE, SIDE), 1),
    "sort": lambda m: (torch.sort, m(2**22)),
    "sort of rows": lambda m: (torch.sort, m(SIDE, 1024)),
    "topk": lambda m: (torch.topk, m(2**23), 100),
    "topk of rows": lambda m: (torch.topk, m(512, 50_000), 50),
    "unique": lambda m: (torch.unique, m.indices(2**20, 2**23)),
    "nonzero": lambda m: (torch.nonzero, m(LONG) > 0),
    "gather": lambda m: (torch.gather, m(SIDE, 4096), 1, m.indices(4096, SIDE, 4096)),
    "scatter_add": lambda m: (torch.scatter_add, m(2**20), 0, m.indices(m.size(2**20), 2**23), m(2**23)),
    "index_add": lambda m: (torch.index_add, m(2**16, 256), 0, m.indices(m.size(2**16), 2**17), m(2**17, 256)),
    "embedding": lambda m: (F.embedding, m.indices(m.size(50_000), 2**16), m(50_000, 768)),
    "softmax": lambda m: (torch.softmax, m(2**15, 2048), 1),
    "cross_entropy": lambda m: (F.cross_entropy, m(2048, 32_000), m.indices(32_000, 2048)),
    "layer_norm": lambda m: (F.layer_norm, m(2**16, 1024), [1024], m.fixed(1024), m.fixed(1024)),
    "batch_norm": lambda m: (batch_norm, m(64, 256, 56, 56)),
    "batch_norm, backward": lambda m: gradient_of(batch_norm, m(64, 256, 56, 56)),
    "matmul": lambda m: (torch.mm, m(4096, 4096), m.fixed(4096, 4096)),
    "matmul, float16": lambda m: (torch.mm, m(4096, 4096, dtype=torch.half), m.fixed(4096, 4096, dtype=torch.half)),
    "bmm": lambda m: (torch.bmm, m(256, 512, 64), m(256, 64, 512)),
    "conv2d": lambda m: (F.conv2d, m(64, 128, 56, 56), m.fixed(128, 128, 3, 3), None, 1, 1),
    "conv2d, depthwise": lambda m: (F.conv2d, m(64, 256, 56, 56), m.fixed(256, 1, 3, 3), None, 1, 1, 1, 256),
    "attention": lambda m: (F.scaled_dot_product_attention, *(m(16, 16, 1024, 64) for _ in range(3))),
    "max_pool2d": lambda m: (F.max_pool2d, m(64, 64, 112, 112), 3, 2, 1),
    "pad, reflect": lambda m: (F.pad, m(64, 64, 112, 112), (3, 3, 3, 3), "reflect"),
    "bilinear": lambda m: (bilinear, m(32, 64, 64, 64)),
    "bilinear, backward": lambda m: gradient_of(bilinear, m(32, 64, 64, 64)),
    "grid_sample": lambda m: (F.grid_sample, m(32, 32, 128, 128), m(32, 128, 128, 2).tanh(), "bilinear", "zeros", True),
    "fft": lambda m: (torch.fft.fft, m(SIDE, 4096, dtype=torch.cfloat)),
}
GROWN = ("sort", "cumsum", "topk", "scatter_add")
LARGER = " x10"


def seconds_per_call(device, function, *args):
    synchronize = getattr(torch, device).synchronize

    def batch(calls):
        synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            function(*args)
        synchronize()
        return (time.perf_counter() - start) / calls

    for _ in range(3):  # compiling, tuning, and learning the kernel's speed
        once = batch(1)
    batch(max(1, int(WARM_SECONDS / once)))  # an idle GPU lowers its clock
    return min(batch(max(1, int(BATCH_SECONDS / once))) for _ in range(3))


def measure(device, shrink, names):
    if device == "keel":
        os.environ["KEEL_FALLBACK"] = "error"
        importlib.import_module("torch_keel")
    torch.backends.cudnn.allow_tf32 = False
    for name in names:
        torch.manual_seed(0)
        maker = Maker(device, (10 if name.endswith(LARGER) else 1) / shrink)
        try:
            result = {"seconds": seconds_per_call(device, *OPS[name.removesuffix(LARGER)](maker))}
        except Exception as error:
            result = {"error": f"{type(error).__name__}: {error}".splitlines()[0]}
        print(json.dumps(result), flush=True)


def compare(beside, shrink, names):
    from torch_keel.cli.children import results

    every = [*names, *(name + LARGER for name in names if name in GROWN)]
    command = [sys.executable, __file__, "--shrink", str(shrink), "--child"]
    ours, theirs = (
        {row["name"]: row for row in results([*command, device], every, 120)} for device in ("keel", beside)
    )
    print(f"{'op':24}{'keel, ms':>10}{beside + ', ms':>10}{'ratio':>8}")
    ratios, failed = {}, False
    for name in every:
        if error := ours[name].get("error") or theirs[name].get("error"):
            print(f"{name:24}{error}")
            failed = True
            continue
        mine, other = ours[name]["seconds"], theirs[name]["seconds"]
        line = f"{name:24}{mine * 1e3:10.3f}{other * 1e3:10.3f}{other / mine:8.2f}"
        if name in names:
            ratios[name] = other / mine
        elif (base := name.removesuffix(LARGER)) in ratios:
            growth, their_growth = mine / ours[base]["seconds"], other / theirs[base]["seconds"]
            failed |= growth > MOST_GROWTH * max(10, their_growth)
            line += f"   grew {growth:.1f} times; {beside} {their_growth:.1f}"
        print(line)
    if not ratios:
        return False
    mean, worst = statistics.geometric_mean(ratios.values()), min(ratios, key=ratios.get)
    print(f"geometric mean of {len(ratios)}: {mean:.2f}; the lowest: {ratios[worst]:.2f} ({worst})")
    return not failed and mean >= LEAST_MEAN and ratios[worst] >= LEAST_RATIO


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("ops", nargs="*", metavar="op", help=f"default: all of {'; '.join(OPS)}")
    parser.add_argument("--beside", default="cuda", help="the device to compare with")
    parser.add_argument("--shrink", type=float, default=1, help="divide the sizes by this, for a small GPU")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        return measure(options.child, options.shrink, options.ops)
    if unknown := [name for name in options.ops if name not in OPS]:
        parser.error(f"no such op: {', '.join(unknown)}")
    return 0 if compare(options.beside, options.shrink, options.ops or list(OPS)) else 1


if __name__ == "__main__":
    sys.exit(main())
