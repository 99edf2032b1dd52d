"""Random orders, and draws from a list of weights."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torch_keel import lang as k
from torch_keel.bridge import registry, tangles
from torch_keel.bridge.planning import operation
from torch_keel.kernels.general.elementwise import elementwise
from torch_keel.kernels.random.sampling import Draws, sample
from torch_keel.lang import maths
from torch_keel.ops.random import keys
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View

_MOST_CATEGORIES = 2**24  # the CPU's limit


@registry.direct("randperm.generator_out")
def randperm(n: int, *, generator: torch.Generator | None = None, out: Tensor) -> Tensor:
    """The order of random 64-bit numbers, among which ties are too rare to bias it."""
    if n < 0:
        raise RuntimeError(f"randperm: n must be non-negative, got {n}")
    if out.is_floating_point() and n - 1 > 2 / torch.finfo(out.dtype).eps:
        raise RuntimeError(
            f"randperm: n cannot be greater than {2 / torch.finfo(out.dtype).eps + 1:.0f} for {out.dtype}"
        )
    if not (out.is_floating_point() or out.is_complex()):
        torch.scalar_tensor(max(n - 1, 0), dtype=out.dtype, device="cpu")  # raises if the dtype cannot hold it
    numbers = torch.empty(n, dtype=torch.int64, device=out.device).random_(generator=generator)
    return out.resize_(n).copy_(numbers.argsort())


tangles.guard("randperm.generator_out")


def _refuse_bad_weights(least: Any, most: Any) -> None:
    with k.when(~((least >= 0) & maths.isfinite(most))):
        k.fault(RuntimeError, "probability tensor contains either `inf`, `nan` or element < 0")
    with k.when((least == 0) & (most == 0)):
        k.fault(RuntimeError, "invalid multinomial distribution (sum of probabilities <= 0)")


def _score(draws: Draws, weight: Any, least: Any, most: Any) -> Any:
    """Gumbel's trick: the largest score wins with the weight's share. A weight of zero scores below every other."""
    _refuse_bad_weights(least, most)
    return maths.log(abs(weight)) - maths.log(-maths.log1p(-draws.uniform(weight.type)))


def _scores(plan: Plan, weights: View, least: View, most: View, key: Any) -> View:
    result = plan.empty(weights.shape, k.holder(weights.element.type))
    sample(plan, _score, key, [result], [weights, least, most], cost=150)
    return result


def _share(weight: Any, least: Any, most: Any, scale: Any) -> Any:
    _refuse_bad_weights(least, most)
    return k.cast(k.where((weight > 0) & (weight <= most), maths.divide(weight, most) * scale, 0.0), k.i64)


def _shares(plan: Plan, weights: View, least: View, most: View) -> View:
    """Weights as integers, whose running sums are exact: a weight of zero then has no room at all."""
    result, scale = plan.empty(weights.shape, k.int64), 2.0 ** (62 - weights.shape[-1].bit_length())
    elementwise(plan, _share, [result], [weights, least, most, k.Scalar(scale, weights.element.type)], cost=32)
    return result


def _point(draws: Draws, total: Any) -> Any:
    return k.cast(draws.below(k.cast(k.greatest(total, 1), k.u64)), k.i64)


def _points(plan: Plan, totals: View, count: int, key: Any) -> View:
    result = plan.empty((*totals.shape[:-1], count), k.int64)
    sample(plan, _point, key, [result], [totals])
    return result


_run_scores = operation(_scores, "multinomial.scores", ("key",))
_run_shares = operation(_shares, "multinomial.shares")
_run_points = operation(_points, "multinomial.points", ("key",))


@registry.direct("multinomial")
def multinomial(weights: Tensor, count: int, replacement: bool = False, *, generator: Any = None) -> Tensor:
    for is_bad, message in (
        (weights.dim() not in (1, 2), "prob_dist must be 1 or 2 dim"),
        (not weights.is_floating_point(), f"multinomial only supports floating-point dtypes, got: {weights.dtype}"),
        (count <= 0, "cannot sample n_sample <= 0 samples"),
    ):
        if is_bad:
            raise RuntimeError(f"multinomial: {message}")
    categories = weights.shape[-1]
    if categories < (1 if replacement else count):
        raise RuntimeError("multinomial: cannot sample n_sample > prob_dist.size(-1) samples without replacement")
    if categories > _MOST_CATEGORIES:
        raise RuntimeError("multinomial: number of categories cannot exceed 2^24")
    key, extremes = keys.draw(generator, weights.device), weights.aminmax(dim=-1, keepdim=True)
    if count == 1:
        return _run_scores(weights, *extremes, key).argmax(-1, keepdim=True)
    if not replacement:
        return _run_scores(weights, *extremes, key).topk(count).indices
    sums = _run_shares(weights, *extremes).cumsum(-1)
    return torch.searchsorted(sums, _run_points(sums[..., -1:], count, key), right=True)
