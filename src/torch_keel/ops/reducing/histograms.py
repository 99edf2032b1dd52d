"""Counting values in bins."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_keel import lang as k
from torch_keel.bridge.checks import must_repeat
from torch_keel.bridge.dtypes import element_of
from torch_keel.bridge.planning import operation
from torch_keel.bridge.registry import direct
from torch_keel.kernels.general.coordinates import Strided
from torch_keel.kernels.general.elementwise import contiguous, elementwise, fill, generate, reshaped
from torch_keel.kernels.general.lookup import Lookup, Rule
from torch_keel.kernels.indexing.scatter import accumulate
from torch_keel.kernels.reducing.search import bisect, bisect_cost
from torch_keel.kernels.reducing.tally import MOST_BINS, counter_for, tally
from torch_keel.lang import maths
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View

_OUTSIDE = -1


def _bin_at(_: Any, position: Any, places: Strided, bins: Any) -> tuple[Any, Any]:
    place = places.get([position])
    return place, (place >= 0) & (place < bins)


def _count(plan: Plan, places: View, bins: int, weights: View | None, dtype: torch.dtype) -> View:
    """`places` has each item's bin."""
    element = element_of(dtype)
    if not weights and bins <= MOST_BINS:
        totals = tally(plan, 1, places.numel, bins, _bin_at, Strided.of(places), bins).view(bins)
    else:
        totals = fill(plan, plan.empty((bins,), element if weights else counter_for(places.numel)), 0)
        source = contiguous(plan, weights, element) if weights else 1
        accumulate(plan, Lookup.slices(totals, {0: places}, Rule(), _OUTSIDE), source, "sum", must_repeat())
    return contiguous(plan, totals, element)


_bincount = operation(_count, "bincount.planned", state=must_repeat)


@direct("bincount")
def bincount(x: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    if x.is_floating_point() or x.is_complex() or x.dtype is torch.bool:
        raise NotImplementedError(f"bincount is not implemented for {x.dtype}")
    if minlength < 0:
        raise RuntimeError(f"bincount: minlength should be >= 0, not {minlength}")
    if x.shape == (0,):
        return x.new_zeros(minlength, dtype=torch.int64)
    least, most = torch.stack(x.aminmax()).tolist() if x.dim() == 1 else (-1, -1)
    if least < 0:
        raise RuntimeError("bincount only supports 1-d non-negative integral inputs.")
    if weights is not None and weights.shape != x.shape:
        raise RuntimeError("bincount: weights should be 1-d and have the same length as input")
    dtype = torch.int64 if weights is None else torch.float32 if weights.dtype is torch.float32 else torch.float64
    return _bincount(x, max(most + 1, minlength), weights, dtype)  # type: ignore[no-any-return]


def _range(name: str, x: Tensor, given: Sequence[float] | None, margin: float) -> tuple[float, float]:
    low, high = given or (torch.stack(x.aminmax()).tolist() if x.numel() else (0, 1))
    if not (math.isfinite(low) and math.isfinite(high) and low <= high):
        raise RuntimeError(f"torch.{name}: range of [{low}, {high}] is not finite, or min exceeds max")
    return (low - margin, high + margin) if low == high else (low, high)


def _even_bin(x: Any, element: k.Element, low: Any, high: Any, bins: Any) -> Any:
    if x.type.is_integer:
        x = k.cast(x, k.i64)
        place = (x - low) * bins // (high - low)
    else:
        # Rounded at each step, as on the CPU, so that a value on an edge goes the same way.
        low, high = k.rounded(low, element), k.rounded(high, element)
        with k.exact():
            scaled = k.rounded(k.rounded(x - low, element) * k.cast(bins, x.type), element)
            place = k.cast(k.rounded(maths.divide(scaled, k.rounded(high - low, element)), element), k.i64)
        place = k.where(low == high, bins // 2, place)  # one value, so large that its margin was rounded away
    return k.where((x >= low) & (x <= high), k.greatest(k.least(place, bins - 1), 0), _OUTSIDE)


def _plan_histc(plan: Plan, x: View, bins: int, low: Any, high: Any, dtype: torch.dtype) -> View:
    places, type_ = plan.empty(x.shape, counter_for(bins)), x.element.type if x.element.type.is_float else k.i64
    elementwise(plan, _even_bin, [places], [x, x.element, k.Scalar(low, type_), k.Scalar(high, type_), bins], cost=32)
    return _count(plan, places.view(x.numel), bins, None, dtype)


_histc = operation(_plan_histc, "histc.planned", late=("low", "high"))


@direct("histc")
def histc(x: Tensor, bins: int = 100, low: Any = 0, high: Any = 0) -> Tensor:
    """Integers are counted too, as on CUDA: libraries pass them on any device but the CPU."""
    if x.is_complex() or x.dtype is torch.bool:
        raise NotImplementedError(f"histc is not implemented for {x.dtype}")
    if bins <= 0:
        raise RuntimeError(f"torch.histc: bins must be > 0, but got {bins}")
    if x.is_floating_point() and low != high:
        torch.histc(torch.empty(0, dtype=x.dtype, device="cpu"), 1, low, high)  # raises for bounds that do not fit
    given = None if low == high and x.numel() else (low, high)
    return _histc(x, bins, *_range("histc", x, given, 1), x.dtype)  # type: ignore[no-any-return]


def _cell(at: Any, points: Strided, axes: Any) -> Any:
    cell, inside = k.const(0, k.i64), k.const(True, k.boolean)
    for axis, (edges, bins) in enumerate(axes):
        x = points.get([at[0], axis])
        cell = cell * bins + bisect(bins, lambda i: edges.get([i]) <= x) - 1
        inside = inside & (x >= edges.get([0])) & (x <= edges.get([bins]))
    return k.where(inside, k.greatest(cell, 0), _OUTSIDE)


def _plan_cells(plan: Plan, points: View, edges: Sequence[View], weights: View | None, dtype: torch.dtype) -> View:
    shape, count = [each.numel - 1 for each in edges], math.prod(points.shape[:-1])
    places = plan.empty((count,), counter_for(math.prod(shape)))
    axes = [(Strided.of(each), bins) for each, bins in zip(edges, shape)]
    points = reshaped(plan, points, count, len(edges))
    generate(plan, _cell, [places], Strided.of(points), axes, cost=sum(map(bisect_cost, shape)))
    return _count(plan, places, math.prod(shape), weights and reshaped(plan, weights, count), dtype).view(*shape)


_cells = operation(_plan_cells, "histogram.planned", state=must_repeat)


def _check_points(x: Tensor, axes: int) -> None:
    if x.dim() < 2 or x.shape[-1] != axes:
        raise RuntimeError(f"torch.histogramdd: bins for {axes} axes do not fit points of shape {list(x.shape)}")
    if not x.is_floating_point():
        raise NotImplementedError(f"torch.histogramdd is not implemented for {x.dtype}")


@direct("_histogramdd_bin_edges")
def bin_edges(x: Tensor, bins: Sequence[int], *, range: Sequence[float] | None = None, **_: Any) -> list[Tensor]:
    _check_points(x, len(bins))
    if min(bins, default=1) <= 0 or (range is not None and len(range) != 2 * len(bins)):
        raise RuntimeError(
            f"torch.histogramdd: needs bins > 0 and two bounds for each axis, but got {bins} and {range}"
        )
    spans = [_range("histogramdd", x[..., i], range and range[2 * i : 2 * i + 2], 0.5) for i, _ in enumerate(bins)]
    return [torch.linspace(*span, count + 1, dtype=x.dtype, device=x.device) for span, count in zip(spans, bins)]


@direct("_histogramdd_from_bin_tensors")
def from_edges(x: Tensor, edges: Sequence[Tensor], *, weight: Tensor | None = None, density: bool = False) -> Tensor:
    _check_points(x, len(edges))
    if any(each.dtype != x.dtype or each.dim() != 1 or len(each) < 2 for each in edges):
        raise RuntimeError(f"torch.histogramdd: the edges of each axis must be a vector of two or more {x.dtype}")
    if weight is not None and (weight.dtype != x.dtype or (weight.shape or (1,)) != x.shape[:-1]):
        raise RuntimeError(f"torch.histogramdd: weight must be {x.dtype}, and of the shape {list(x.shape[:-1])}")
    counts: Tensor = _cells(x, edges, weight, x.dtype)
    if density:
        counts = counts / counts.sum()
        for axis, each in enumerate(edges):
            counts /= each.diff().view(-1, *[1] * (len(edges) - axis - 1))
    return counts


@direct("_histogramdd_from_bin_cts")
def from_counts(x: Tensor, bins: Sequence[int], *, range: Any = None, **options: Any) -> Tensor:
    return from_edges(x, bin_edges(x, bins, range=range), **options)


@direct("histogram.bin_ct", "histogram.bins_tensor")
def histogram(
    x: Tensor, bins: Any = 100, *, range: Any = None, weight: Tensor | None = None, density: bool = False
) -> tuple[Tensor, Tensor]:
    points = x.reshape(-1, 1)
    edges = bins.clone() if isinstance(bins, Tensor) else bin_edges(points, [bins], range=range)[0]
    return from_edges(points, [edges], weight=None if weight is None else weight.reshape(-1), density=density), edges
