"""Distributions that fill a tensor in place. PyTorch builds `rand`, `randn`, `randint` and their like on these."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_keel import lang as k
from torch_keel.bridge import overlap, registry, tangles
from torch_keel.bridge.dtypes import DTYPES
from torch_keel.bridge.layouts import broadcast
from torch_keel.bridge.planning import operation
from torch_keel.kernels.random import philox
from torch_keel.kernels.random.sampling import Draws, sample
from torch_keel.lang import maths
from torch_keel.ops.random import keys
from torch_keel.ops.random.keys import sampler
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View


def _changed(number: Any, change: Callable[[Any], Any]) -> Any:
    return number.map(change) if isinstance(number, k.Late) else change(number)


def _fill(plan: Plan, function: Callable[..., Any], key: Any, x: View, *numbers: Any, cost: float = 100) -> View:
    """The numbers arrive as floats. A complex tensor's parts are filled alike."""
    overlap.refuse_self_overlap(x)
    type_ = k.f64 if x.element.type.real is k.f64 else k.f32
    inputs = [each if isinstance(each, View | k.Element) else k.Scalar(each, type_) for each in numbers]
    sample(plan, function, key, [x.as_element(x.element.part or x.element)], inputs, cost)
    return x


def _uniform(draws: Draws, low: Any, high: Any, element: k.Element) -> Any:
    value = k.fma(philox.uniform(draws.bits(low.type.bits)), high - low, low)
    return k.where(k.rounded(value, element) >= k.rounded(high, element), low, value)


def _normal(draws: Draws, mean: Any, std: Any) -> Any:
    return k.fma(draws.normal(std.type), std, mean)


def _log_normal(draws: Draws, mean: Any, std: Any) -> Any:
    return maths.exp(_normal(draws, mean, std))


def _exponential(draws: Draws, rate: Any) -> Any:
    return -maths.log(draws.uniform(rate.type)) / rate


def _cauchy(draws: Draws, median: Any, sigma: Any) -> Any:
    sine, cosine = maths.sincospi(draws.uniform(sigma.type))
    return median + sigma * cosine / sine


def _geometric(draws: Draws, p: Any) -> Any:
    return k.native("ceil", _exponential(draws, -maths.log1p(-p)))


def _bernoulli(draws: Draws, p: Any) -> Any:
    return draws.uniform(p.type) < p


def _checked_bernoulli(draws: Draws, p: Any) -> Any:
    with k.when(~((p >= 0) & (p <= 1))):
        k.fault(RuntimeError, "Expected p_in >= 0 && p_in <= 1: a probability is out of range")
    return _bernoulli(draws, p)


@sampler("uniform_", late=("low", "high"))
def uniform_(plan: Plan, x: View, low: Any = 0.0, high: Any = 1.0, *, key: Any) -> View:
    return _fill(plan, _uniform, key, x, low, high, x.element.part or x.element, cost=20)


@sampler("normal_", late=("mean", "std"))
def normal_(plan: Plan, x: View, mean: Any = 0.0, std: Any = 1.0, *, key: Any) -> View:
    return _fill(plan, _normal, key, x, mean, _changed(std, lambda s: s / math.sqrt(2)) if x.element.part else std)


@sampler("log_normal_", late=("mean", "std"))
def log_normal_(plan: Plan, x: View, mean: Any = 1.0, std: Any = 2.0, *, key: Any) -> View:
    return _fill(plan, _log_normal, key, x, mean, std)


@sampler("exponential_", late=("rate",))
def exponential_(plan: Plan, x: View, rate: Any = 1.0, *, key: Any) -> View:
    return _fill(plan, _exponential, key, x, rate)


@sampler("cauchy_", late=("median", "sigma"))
def cauchy_(plan: Plan, x: View, median: Any = 0.0, sigma: Any = 1.0, *, key: Any) -> View:
    return _fill(plan, _cauchy, key, x, median, sigma)


@sampler("geometric_", late=("p",))
def geometric_(plan: Plan, x: View, p: Any, *, key: Any) -> View:
    return _fill(plan, _geometric, key, x, p)


@sampler("bernoulli_.float", "bernoulli_.Tensor", late=("p",))
def bernoulli_(plan: Plan, x: View, p: Any = 0.5, *, key: Any) -> View:
    if isinstance(p, View) and broadcast(x.shape, p.shape) != x.shape:
        raise RuntimeError(f"bernoulli_: probabilities of shape {list(p.shape)} cannot fill shape {list(x.shape)}")
    is_tensor = isinstance(p, View) or isinstance(getattr(p, "kind", None), torch.dtype)
    return _fill(plan, _checked_bernoulli if is_tensor else _bernoulli, key, x, p, cost=20)


def _integer(draws: Draws, low: Any, count: Any) -> Any:
    return low + k.cast(draws.below(count), low.type)


def _integers(plan: Plan, x: View, low: Any, count: Any, key: Any) -> View:
    overlap.refuse_self_overlap(x)
    type_ = k.u64 if DTYPES[x.element] is torch.uint64 else k.i64
    sample(plan, _integer, key, [x], [k.Scalar(low, type_), k.Scalar(count, k.u64)])
    return x


_fill_integers = operation(_integers, "random_.integers", ("low", "count", "key"))


@functools.lru_cache(1024)
def _bounds(dtype: torch.dtype, low: int, high: int | None) -> tuple[int, int]:
    """The first value, and how many there are. For a float dtype, both ends move inwards to integers that it holds."""
    torch.empty(1, dtype=dtype, device="cpu").random_(low, high, generator=torch._C.Generator())  # raises for bad ones
    if not dtype.is_floating_point:
        top = 1 if dtype is torch.bool else min(torch.iinfo(dtype).max, 2**63 - 1)
        return low, (top + 1 if high is None else high) - low
    digits = 1 - round(math.log2(torch.finfo(dtype).eps))

    def round_down(n: int) -> int:
        spare = max(abs(n).bit_length() - digits, 0)
        return (n >> spare) << spare

    low = -round_down(-low)
    return low, round_down(2**digits if high is None else high - 1) + 1 - low


@registry.direct("random_", "random_.from")
def random_(x: Tensor, low: int = 0, high: int | None = None, *, generator: torch.Generator | None = None) -> Tensor:
    return _fill_integers(x, *_bounds(x.dtype, low, high), keys.draw(generator, x.device))


@registry.direct("random_.to")
def random_to(x: Tensor, high: int, *, generator: torch.Generator | None = None) -> Tensor:
    return random_(x, 0, high, generator=generator)


@registry.direct("bernoulli.out")
def bernoulli_out(p: Tensor, *, generator: torch.Generator | None = None, out: Tensor) -> Tensor:
    return out.resize_(p.shape).bernoulli_(p, generator=generator)


tangles.guard("bernoulli.out")
