"""A test against the CPU of each path that kernels take on a device. ``keel doctor`` runs them in a child process.

Large problems get other kernels than small ones, so both are here.
"""

import json
import math
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_keel.drivers.adapter import Adapter
from torch_keel.drivers.limits import Limits, limits_of
from torch_keel.frontend import NAME, api
from torch_keel.runtime import devices
from torch_keel.runtime.trust.verdicts import Verdicts

# Each takes a float32 tensor of shape (3, 4, 18, 18). Where a lone result has a gradient, that is compared too.
Test = Callable[[Tensor], Tensor | Sequence[Tensor]]
DRIVER_CHECKS = "driver checks"
PAGED = "paged and wide"  # it needs a process of its own
_SLOW = 0.05  # seconds for a product of side 512, which is 5 GFLOPS
_SLACK = {torch.float16: 4e-3, torch.bfloat16: 3e-2, torch.float32: 1e-4, torch.float64: 1e-11}  # of the largest value


@cache
def _is_slow() -> bool:
    """Some software drivers, as under Wine, say that they are GPUs."""
    if api.get_device_properties().kind == "software":
        return True
    square, times = torch.ones(512, 512, device=NAME), []
    for _ in range(3):
        started = time.perf_counter()
        (square @ square)[0, 0].item()
        times.append(time.perf_counter() - started)
    return min(times) > _SLOW


def _large(size: int) -> int:
    return max(1, size // 8) if _is_slow() else size


def _random(x: Tensor, *shape: int) -> Tensor:
    return torch.randn(shape).to(x.device)


def _trained(x: Tensor, function: Callable[..., Tensor], *shapes: Sequence[int], dtype: torch.dtype) -> list[Tensor]:
    """The result and the gradients. The CPU is given the same numbers in float32, where it is quick and exact."""

    def new(shape: Sequence[int]) -> Tensor:
        rounded = torch.randn(shape).to(dtype)
        return rounded.float() if x.is_cpu else rounded.to(x.device)

    inputs = [new(shape).requires_grad_() for shape in shapes]
    result = function(*inputs)
    return [result, *torch.autograd.grad(result, inputs, new(result.shape))]


def _products(x: Tensor, dtype: torch.dtype) -> list[Tensor]:
    sizes = [(_large(2048), _large(1024), _large(2048)), (60, _large(40_001), 33), (1, _large(2048), _large(1000))]
    return [each for m, k, n in sizes for each in _trained(x, torch.mm, (m, k), (k, n), dtype=dtype)]


def _convolutions(x: Tensor, dtype: torch.dtype) -> list[Tensor]:
    images = (_large(16), width := _large(128), 28, 28)
    layers = [(width, 1, 1), (width, 2, 1), (1, 1, width)]  # inputs to a group, stride and groups
    return [
        each
        for inputs, stride, groups in layers
        for layer in [partial(F.conv2d, stride=stride, padding=1, groups=groups)]
        for each in _trained(x, layer, images, (width, inputs, 3, 3), dtype=dtype)
    ]


def _attention(x: Tensor, dtype: torch.dtype) -> list[Tensor]:
    heads, cache = (_large(4), _large(12), _large(512), 64), (1, 2, 1500, 64)
    causal = _trained(x, partial(F.scaled_dot_product_attention, is_causal=True), heads, heads, heads, dtype=dtype)
    return causal + _trained(x, F.scaled_dot_product_attention, (1, 2, 1, 64), cache, cache, dtype=dtype)


def _long_rows(x: Tensor) -> list[Tensor]:
    rows = _random(x, 4, _large(2**19) + 1)
    return [
        rows.var(1),
        rows.argmax(1),
        rows.softmax(1),
        rows.sort().values,
        rows.topk(50).values,
        rows.abs().cumsum(1),
    ]


def _solves(x: Tensor) -> list[Tensor]:
    """Matrices that one invocation, one subgroup, one workgroup and many launches take. Their rows must be swapped."""
    sizes = [(_large(20_000), 6), (_large(512), 24), (8, 60), (1, 150)]
    matrices = [_random(x, count, n, n) + 4 * n**0.5 * torch.eye(n).flip(0).to(x.device) for count, n in sizes]
    squares = [a @ a.mT for a in matrices[-2:]]
    return [*(torch.linalg.solve(a, a.sum(-1) + 1) for a in matrices), *map(torch.linalg.cholesky, squares)]


def _integers(x: Tensor) -> list[Tensor]:
    a, b = (torch.randint(1, top, (999,)).to(x.device) for top in (2**62, 2**40))
    return [a * b, -a // b, a % b, a >> 37, a.float().view(torch.int32), b.cumsum(0)]


def _narrow_stores(x: Tensor) -> list[Tensor]:
    results = [torch.ones(10_001, dtype=dtype, device=x.device) for dtype in (torch.bool, torch.int8, torch.int16)]
    for result in results:
        result[1::3] = 0
    return results


def _every_half(x: Tensor) -> list[Tensor]:
    """There and back, denormal ones included, bit for bit."""
    halves = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.float16)
    singles = halves[~halves.isnan()].to(x.device).float()
    return [singles.view(torch.int32), singles.half().view(torch.int16), (singles * 0.75).half().view(torch.int16)]


def _special_values(x: Tensor) -> list[Tensor]:
    odd = torch.tensor([math.nan, math.inf, -math.inf, -0.0, 0.0, 1.0]).to(x.device)
    return [odd * 0, odd - odd, 1 / odd, odd.isnan(), odd == odd, odd.maximum(odd.flip(0)), odd[2:].softmax(0)]


def _atomics(x: Tensor) -> list[Tensor]:
    places, values = torch.randint(50, (20_000,)).to(x.device), _random(x, 20_000)
    sums = [each.new_zeros(50).index_add(0, places, each) for each in (values, places, places.int())]
    return [*sums, values.new_zeros(50).scatter_reduce(0, places, values, "amax")]


def _many_tensors(x: Tensor) -> list[Tensor]:
    parts = [_random(x, 1 + n) for n in range(100)]
    return [torch.cat(torch._foreach_add(parts, parts)), torch.stack(torch._foreach_norm(parts))]


def _draws_are_uniform(x: Tensor) -> Tensor:
    draws = torch.rand(20_000, device=x.device).cpu()
    return ((draws.mean() - 1 / 2).abs() < 0.02) & ((draws.var() - 1 / 12).abs() < 0.01)


def _bad_index_raises(x: Tensor) -> Tensor:
    try:
        x.detach()[torch.tensor([0, 9]).to(x.device)].cpu()
    except IndexError:
        return torch.tensor(True)
    return torch.tensor(False)


def _events_keep_time(x: Tensor) -> Tensor:
    if x.is_cpu:
        return torch.tensor(True)
    start, end, began = api.Event(enable_timing=True), api.Event(enable_timing=True), time.perf_counter()
    start.record()
    start.synchronize()
    time.sleep(0.2)
    end.record()
    return torch.tensor(0.15 < start.elapsed_time(end) / 1e3 < 1.2 * (time.perf_counter() - began))


def _replayed(x: Tensor) -> list[Tensor]:
    def step(x: Tensor) -> Tensor:
        return (x @ x).tanh().softmax(-1) + x.sum()

    compiled = step if x.is_cpu else torch.compile(step)
    return [compiled(x.detach() + n) for n in range(8)]


def _paged(x: Tensor) -> list[Tensor]:
    a = _random(x, 600, 600)
    return [a.t() + a, a.sum(0), a @ a[:, :40], a.half()[torch.randperm(600).to(x.device)]]


def _as_if_huge(adapter: Adapter) -> tuple[Adapter, Limits]:
    """Small tensors are then treated as those of over 2 GiB and over one allocation are."""
    limits = limits_of(adapter)
    return adapter, replace(limits, target=replace(limits.target, page_bits=16), largest_block=2**16, always_wide=True)


TESTS: dict[str, Test] = {
    "copies": lambda x: torch.cat([x.transpose(1, 3).contiguous(), x.permute(0, 3, 2, 1)]),
    "large copies": lambda x: torch.arange(_large(2**25), dtype=torch.int32).to(x.device),
    "elementwise": lambda x: (x * 30).sin() + x.tanh() * x.exp(),
    "special values": _special_values,
    "integers": _integers,
    "narrow stores": _narrow_stores,
    "halves": lambda x: [*_every_half(x), (x.detach().half() * 2).bfloat16().view(torch.int16)],
    "float64": lambda x: (x.double().sin() @ x.double()).exp(),
    "reductions": lambda x: x.sum((0, 2)) + x.amax((0, 3)),
    "long rows": _long_rows,
    "matmul": lambda x: x.view(54, 72) @ x.view(72, 54),
    "large matmul": partial(_products, dtype=torch.float32),
    "half matmul": lambda x: _products(x, torch.float16) + _products(x, torch.bfloat16),
    "convolution": lambda x: F.conv2d(x, x[:, :, :3, :3], padding=1),
    "large convolution": partial(_convolutions, dtype=torch.float32),
    "half convolution": partial(_convolutions, dtype=torch.float16),
    "pooling": lambda x: F.max_pool2d(x, 2),
    "normalization": lambda x: F.batch_norm(x, None, None, training=True) * F.layer_norm(x, [18]),
    "softmax": lambda x: x.log_softmax(-1) * x,
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
    "large attention": partial(_attention, dtype=torch.float32),
    "half attention": partial(_attention, dtype=torch.float16),
    "indexing": lambda x: x[:, torch.tensor([3, 0, 3]).to(x.device)],
    "atomics": _atomics,
    "bad index": _bad_index_raises,
    "many tensors": _many_tensors,
    "sort and scan": lambda x: x.detach().flatten(1).sort().values.cumsum(1),
    "linear algebra": _solves,
    "Fourier transform": lambda x: torch.view_as_real(torch.fft.rfft2(x.detach())),
    "random numbers": _draws_are_uniform,
    "events": _events_keep_time,
    "compile and replay": _replayed,
    PAGED: _paged,
}


def _outcome(name: str, device: str) -> list[Tensor]:
    torch.manual_seed(0)
    x = torch.randn(3, 4, 18, 18).to(device).requires_grad_()
    result = TESTS[name](x)
    if isinstance(result, Tensor):
        result = [result, *(torch.autograd.grad(result, x, result.detach()) if result.requires_grad else ())]
    return [tensor.detach().cpu() for tensor in result]


def check(name: str, device: str) -> None:
    with api.configure(fallback="error"), api.device(device):
        pairs = zip(_outcome(name, device), _outcome(name, "cpu"), strict=True)
    for number, (got, expected) in enumerate(pairs):
        slack = 0.0
        if expected.is_floating_point():
            slack = _SLACK[got.dtype] * expected.nan_to_num(0, 0, 0).abs().max().item()
            got, expected = got.double(), expected.double()
        label = f"result {number}, of shape {list(got.shape)}: {{}}".format
        torch.testing.assert_close(got, expected, rtol=0, atol=slack, equal_nan=True, msg=label)


def _report(name: str, index: int) -> dict[str, str]:
    if name == DRIVER_CHECKS:
        adapter = devices.adapters()[index]
        failures = Verdicts(*devices.configure(adapter), devices.backend_of(adapter.api), afresh=True).failures()
        return {"note": "; ".join(f"{feature} turned off: {why}" for feature, why in failures.items()) or "ok"}
    if name == "float64" and name not in api.get_device_properties(index).features:
        return {"note": "runs on the CPU"}
    if name == PAGED:
        devices.configure = _as_if_huge
    check(name, f"{NAME}:{index}")
    return {}


def main() -> None:
    index, *names = sys.argv[1:]
    warnings.simplefilter("ignore")  # so that the last line of a crash is the driver's
    for name in names:
        try:
            result = _report(name, int(index))
        except Exception as error:
            result = {"error": f"{type(error).__name__}: {' '.join(str(error).split())}"}
        print(json.dumps(result), flush=True)
