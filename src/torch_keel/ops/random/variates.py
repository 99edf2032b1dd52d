"""Distributions whose parameters are tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_keel import lang as k
from torch_keel.bridge import registry
from torch_keel.bridge.dtypes import DTYPES
from torch_keel.bridge.layouts import broadcast
from torch_keel.bridge.planning import operation
from torch_keel.kernels.random import distributions
from torch_keel.kernels.random.sampling import Draws, sample
from torch_keel.lang import maths
from torch_keel.ops.random import keys
from torch_keel.ops.random.keys import sampler
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View


def _new(plan: Plan, function: Callable[..., Any], key: Any, *inputs: Any, cost: float = 1000) -> View:
    views = [x for x in inputs if isinstance(x, View)]
    result = plan.empty(broadcast(*(view.shape for view in views)), views[0].element)
    inputs = tuple(x if isinstance(x, View) else k.Scalar(x, result.element.type.real) for x in inputs)
    sample(plan, function, key, [result], inputs, cost)
    return result


def _refuse_negative(x: Any, message: str) -> None:
    with k.when(~(x >= 0)):
        k.fault(RuntimeError, message)


def _normal(draws: Draws, mean: Any, std: Any) -> Any:
    real = mean.type.real
    std = k.cast(std, real)
    _refuse_negative(std, "normal expects all elements of std >= 0.0")
    if mean.type.is_complex:
        return mean + k.Complex(draws.normal(real), draws.normal(real)) * (std * 0.5**0.5)
    return k.fma(draws.normal(real), std, mean)


@sampler("normal.Tensor_float", "normal.float_Tensor", "normal.Tensor_Tensor", late=("mean", "std"))
def normal(plan: Plan, mean: Any, std: Any = 1.0, *, key: Any) -> View:
    return _new(plan, _normal, key, mean, std, cost=100)


def _poisson(draws: Draws, rate: Any) -> Any:
    _refuse_negative(rate, "invalid Poisson rate, expected rate to be non-negative")
    return distributions.poisson(draws, rate)


@sampler("poisson")
def poisson(plan: Plan, rate: View, *, key: Any) -> View:
    return _new(plan, _poisson, key, rate)


@sampler("binomial")
def binomial(plan: Plan, count: View, chance: View, *, key: Any) -> View:
    return _new(plan, distributions.binomial, key, count, chance, cost=2000)


def _gamma(draws: Draws, shape: Any, least: Any) -> Any:
    scale, logarithm = distributions.gamma(draws, shape)
    return k.maximum(scale * maths.exp(logarithm), least)


@sampler("_standard_gamma")
def standard_gamma(plan: Plan, shape: View, *, key: Any) -> View:
    return _new(plan, _gamma, key, shape, torch.finfo(DTYPES[shape.element]).tiny)


def _log_gamma(draws: Draws, shape: Any) -> Any:
    scale, logarithm = distributions.gamma(draws, shape)
    return k.maximum(maths.log(scale) + logarithm, -1e38)


_log_gammas = operation(
    lambda plan, shape, key: _new(plan, _log_gamma, key, shape), "_sample_dirichlet.gamma", ("key",)
)


@registry.direct("_sample_dirichlet")
def sample_dirichlet(concentration: Tensor, generator: torch.Generator | None = None) -> Tensor:
    """From logarithms, since with small concentrations every gamma variate of a row may underflow."""
    if not concentration.is_floating_point():
        raise NotImplementedError(f"_sample_dirichlet is not implemented for {concentration.dtype}")
    info = torch.finfo(concentration.dtype)
    wide = concentration.to(torch.promote_types(concentration.dtype, torch.float32))
    shares = _log_gammas(wide, keys.draw(generator, wide.device)).softmax(-1)
    return shares.clamp_(info.tiny, 1 - info.eps / 2).to(concentration.dtype)
