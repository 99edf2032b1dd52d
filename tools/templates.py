"""Checks that a plan which is reused for other sizes is the plan that would have been built for them.

    python -m tools.templates [ENTRY ...] [--seed N] [--rounds N]

It collects the calls that OpInfo's samples make to planners, with gradients. It changes their sizes at random, makes a
template at one set of sizes, and tries it at others. Where its guards pass, it must equal the plan built afresh, and
that must not raise. Tensors here have no memory and nothing is launched, so sizes may be as large as they like.
"""

import argparse
import collections
import contextlib
import math
import random
import sys
import warnings
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves, tree_map

import torch_keel  # noqa: F401
from torch_keel.bridge import building, cache, keys, templates, tensors
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import dense_strides
from torch_keel.runtime.storage.storage import Storage
from torch_keel.runtime.tuning.tuner import Tuner

EDGES = [0, 1, 2, 3, 4, 5, 7, 8, 9, 16, 31, 32, 33, 63, 64, 65, 127, 128, 129, 255, 256, 257, 511, 512, 513, 1000, 1025]
EDGES += [2047, 2048, 2049, 4100, 8191, 8192, 8193, 65535, 65536, 65537, 2**20, 2**30 + 1, 2**31 - 1, 2**31 + 8]
MOST_STEPS = 40  # a longer plan, as for a large matrix, would take most of the time


class TooLongError(BaseException):
    pass


def calls_of(entry, samples: int) -> list:
    """The ops and the requests that an entry's samples lead to."""
    found, plan = [], cache.Cache.plan

    def noting(self, key, request):
        op = self._again.__self__
        found.append((op, request._replace(args=tree_map(blank, request.args), kwargs=tree_map(blank, request.kwargs))))
        return plan(self, key, request)

    supported = entry.supported_dtypes("cpu")
    dtype = next((each for each in (torch.float32, torch.int64, torch.complex64) if each in supported), None)
    with mock.patch.object(cache.Cache, "plan", noting), mock.patch.object(templates.Family, "learn"):
        made = list(entry.sample_inputs("cpu", dtype)) if dtype else []
        for sample in random.sample(made, min(samples, len(made))):
            with contextlib.suppress(Exception):  # the sweep of OpInfo answers for those
                first, args, kwargs = tree_map(moved, (sample.input, sample.args, sample.kwargs))
                results = [x for x in tree_leaves(entry(first, *args, **kwargs)) if getattr(x, "requires_grad", 0)]
                torch.autograd.backward(results, [torch.ones_like(x) for x in results])
    return found


def moved(x):
    if isinstance(x, torch.Tensor):
        return x.detach().to("keel").requires_grad_(x.is_floating_point())
    return "keel" if isinstance(x, str) and x == "cpu" else x


def blank(x, shape=None, strides=None):
    if not (isinstance(x, torch.Tensor) and x.is_keel):
        return x
    shape, strides = (x.shape, x.stride()) if shape is None else (shape, strides)
    if math.prod(max(n, 1) + 4 for n in shape) > 2**36:
        raise TooLongError
    return tensors.wrap(Storage(0, (tensors.span(shape, strides) + 1) * x.itemsize), shape, strides, x.dtype)


def changed(request, chance: random.Random, near: bool):
    """Gives one size another value: wherever it stands, so that the call stays valid, or else here and there."""
    leaves = tree_leaves((request.args, request.kwargs))
    sizes = [n for x in leaves for n in (x.shape if isinstance(x, torch.Tensor) else [x] * (type(x) is int))]
    old, share = chance.choice([n for n in sizes if n > 1] or sizes or [0]), chance.choice([1, 1, 1, 0.5])
    new = old + chance.choice([-8, -4, -2, -1, 1, 2, 4, 8, 64, old]) if near else chance.choice(EDGES)
    gap = chance.choice([0] * 6 + [1, 4])

    def number(n):
        return max(new, 0) if n == old and chance.random() < share else n

    def change(x):
        if not isinstance(x, torch.Tensor):
            return number(x) if type(x) is int else x
        shape, order = [number(n) for n in x.shape], sorted(range(x.dim()), key=lambda axis: -x.stride(axis))
        padded = [n + gap * (axis == order[-1]) for axis, n in enumerate(shape)]
        return blank(x, shape, [new * bool(old) for new, old in zip(dense_strides(padded, order), x.stride())])

    return request._replace(args=tree_map(change, request.args), kwargs=tree_map(change, request.kwargs))


def outcome(op, request):
    try:
        return building.build(request)
    except TooLongError:
        raise
    except Exception as error:
        return error


def check(op, request, chance: random.Random, rounds: int, counts: collections.Counter) -> list[str]:
    wrong = []
    for _ in range(rounds):
        with contextlib.suppress(TooLongError):
            seed = request
            for _ in range(chance.randrange(4)):
                seed = changed(seed, chance, near=False)
            key, real = op.scan(seed.args, seed.kwargs)[0], outcome(op, seed)
            if isinstance(real, Exception) or not keys.can_be_symbolic(key):
                continue
            built, function = templates.trace(key, seed, real) or (None, None)
            template = built and templates.Template(built, function, key)
            counts["templates" if template else f"no template: {seed.label}"] += 1
            for turn in range(12 if template else 0):
                other = changed(seed, chance, near=turn % 3 > 0)
                other_key = op.scan(other.args, other.kwargs)[0]
                if other_key == key or keys.family_of(other_key) != keys.family_of(key):
                    continue
                if not isinstance(sizes := templates._tried(template.sizes, other_key), tuple):
                    counts["refused"] += 1
                    continue
                counts["reused"] += 1
                fresh = outcome(op, other)
                if isinstance(fresh, Exception) or building.described(fresh) != building.described(built, sizes):
                    wrong.append(f"{seed.label}: made for {key}, wrong for {other_key}: {fresh!r:.200}")
    return wrong


@contextlib.contextmanager
def planning_only():
    step = Plan._step

    def bounded(plan, *args):
        if len(plan.steps) >= MOST_STEPS:
            raise TooLongError
        return step(plan, *args)

    def require_room(tuner, name, nbytes):
        if nbytes > 2**36:  # as if the device had so much
            raise TooLongError

    with mock.patch.object(Plan, "_step", bounded), mock.patch.object(Tuner, "require_room", require_room):
        yield


def run(entries, seed: int, rounds: int, samples: int = 6) -> tuple[list[str], collections.Counter]:
    wrong, counts, seen = [], collections.Counter(), collections.Counter()
    random.seed(seed)
    for entry in entries:
        calls = calls_of(entry, samples)
        with planning_only():
            for op, request in calls:
                seen[op] += 1
                if seen[op] <= samples:
                    wrong += check(op, request, random.Random(random.random()), rounds, counts)
    counts["planners"] = len(seen)
    return wrong, counts


def main() -> None:
    from torch.testing._internal.common_methods_invocations import op_db

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("entries", nargs="*")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=4)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.keel.configure(fallback="error", autotune=False)
    wrong, counts = run(
        [each for each in op_db if each.name in args.entries or not args.entries], args.seed, args.rounds
    )
    print(*wrong, dict(counts), sep="\n")
    sys.exit(bool(wrong))


if __name__ == "__main__":
    main()
