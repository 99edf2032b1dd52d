"""Sampling [batch, channel, *spatial] at the points of a grid, [batch, *points, coordinate], whose x comes first."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from typing import NamedTuple

from torch_keel import lang as k
from torch_keel.kernels.general.coordinates import Strided
from torch_keel.kernels.general.elementwise import fill, generate
from torch_keel.kernels.general.functions import Term
from torch_keel.kernels.general.reduce import fold
from torch_keel.kernels.general.reducers import Sum
from torch_keel.kernels.nn.resampling import cubic_weights
from torch_keel.kernels.nn.spreading import Touch, spread
from torch_keel.lang import Number, Size, Sizes, Value, Values, maths
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View

TAPS = {"bilinear": 2, "nearest": 1, "bicubic": 4}  # along each axis, in the order of PyTorch's numbers
PADDINGS = ("zeros", "border", "reflection")


class _Tap(NamedTuple):
    """One of the positions that a point reads along one axis."""

    place: Value
    valid: Value
    weight: Value
    slope: Value  # of the weight, by the grid's coordinate


def _cubic_slopes(t: Value, a: float = -0.75) -> list[Value]:
    near = [(3 * (a + 2) * x - 2 * (a + 3)) * x for x in (t, 1 - t)]
    far = [(3 * a * x - 10 * a) * x + 8 * a for x in (t + 1, 2 - t)]
    return [far[0], near[0], -near[1], -far[1]]


class Sampler(NamedTuple):
    """A grid of points, the sizes of the images that it samples, and PyTorch's options for that."""

    grid: Strided
    sizes: Sizes
    mode: str
    padding: str
    corners: bool
    in_pixels: bool = False  # the grid counts pixels, and does not run from -1 to 1

    def _padded(self, place: Value, size: Value) -> tuple[Value, Value]:
        """The place inside the image that stands for this one, and its derivative."""
        slope = k.const(1, place.type)
        if self.padding == "reflection":
            low, span = (0.0, size - 1) if self.corners else (-0.5, size)
            extra = maths.fmod(abs(place - low), 2 * span)
            slope = k.where((place < low) ^ (extra >= span), -slope, slope)
            place = k.where(span == 0, 0.0, k.least(extra, 2 * span - extra) + low)
        if self.padding != "zeros":
            slope = k.where((place > 0) & (place < size - 1), slope, 0.0)
            place = k.where(k.isnan(place), 0.0, maths.clamp(place, 0.0, size - 1))
        return place, slope

    def _along(self, coordinate: Value, length: Size) -> list[_Tap]:
        size = k.cast(length, coordinate.type)
        stretch = (size - 1 if self.corners else size) * 0.5
        with k.exact():
            place = (coordinate + 1) * stretch - (0 if self.corners else 0.5)
        if self.in_pixels:
            place, stretch = coordinate, k.const(1, coordinate.type)
        if self.mode == "bicubic":
            first = k.native("floor", place)
            places = [self._padded(first + i, size)[0] for i in range(-1, 3)]
            weights, slopes = cubic_weights(place - first), _cubic_slopes(place - first)
        else:
            place, slope = self._padded(place, size)
            first, stretch = k.native("floor" if self.mode == "bilinear" else "round", place), stretch * slope
            places, weights, slopes = (
                [first, first + 1],
                [first + 1 - place, place - first],
                [k.const(i, place.type) for i in (-1, 1)],
            )
            if self.mode == "nearest":
                places, weights, slopes = [first], [k.const(1, place.type)], [k.const(0, place.type)]
        taps = []
        for place, weight, rate in zip(places, weights, slopes):
            valid = (place >= 0) & (place < size) & ~k.isnan(place)
            index = k.least(k.cast(k.where(valid, place, 0.0), k.index_type()), length - 1)
            if len(self.sizes) == 3:  # the CPU reads zero at a point that is not finite, but only in a volume
                weight = k.where(valid, weight, 0.0)
            taps.append(_Tap(index, valid, weight, rate * stretch))
        return taps

    def around(self, point: Values) -> list[tuple[tuple[_Tap, ...], Value]]:
        """Each pixel that a point reads: its tap on each axis, and whether it lies in the image."""
        last = len(self.sizes) - 1
        axes = [self._along(self.grid.get([*point, last - axis]), size) for axis, size in enumerate(self.sizes)]
        pixels = itertools.product(*axes)
        return [(taps, functools.reduce(operator.and_, (tap.valid for tap in taps))) for taps in pixels]


def _read(x: Strided, image: Values, sampler: Sampler, point: Values) -> list[tuple[Value, tuple[_Tap, ...]]]:
    return [(x.get([*image, *(tap.place for tap in taps)], valid), taps) for taps, valid in sampler.around(point)]


def _sample(at: Values, x: Strided, sampler: Sampler) -> Number:
    pixels = _read(x, at[:2], sampler, [at[0], *at[2:]])
    return sum(value * math.prod(tap.weight for tap in taps) for value, taps in pixels)


def _count(sampler: Sampler) -> int:
    return int(TAPS[sampler.mode] ** len(sampler.sizes))


def sample(plan: Plan, out: View, x: View, sampler: Sampler) -> None:
    generate(plan, _sample, [out], Strided.of(x), sampler, cost=60 + 8 * _count(sampler))


def _by_coordinate(point: Values, channel: Value, grad: Strided, x: Strided, sampler: Sampler) -> Term:
    pixels, outer = _read(x, [point[0], channel], sampler, point), grad.get([point[0], channel, *point[1:]])

    def along(axis: int) -> Number:
        return sum(v * math.prod(t.slope if i == axis else t.weight for i, t in enumerate(taps)) for v, taps in pixels)

    return tuple(outer * along(axis) for axis in reversed(range(len(sampler.sizes)))), True


def grid_gradient(plan: Plan, out: View, grad: View, x: View, sampler: Sampler) -> None:
    if sampler.mode == "nearest":
        fill(plan, out, 0)
        return
    parts = [out.select(out.ndim - 1, i) for i in range(out.shape[-1])]
    arguments = (Strided.of(grad), Strided.of(x), sampler)
    total = Sum(out.element.type, len(parts))
    fold(plan, total, parts, x.shape[1], _by_coordinate, *arguments, cost=60 + 16 * _count(sampler))


def _touched(point: Values, sampler: Sampler) -> list[Touch]:
    found: list[Touch] = []
    for taps, valid in sampler.around(point):
        pixel = point[0]
        for tap, size in zip(taps, sampler.sizes):
            pixel = pixel * size + tap.place
        found.append((pixel, math.prod(tap.weight for tap in taps), valid))
    return found


def image_gradient(plan: Plan, out: View, grad: View, sampler: Sampler, repeatable: bool) -> None:
    spread(plan, out, grad.movedim(1, -1), _touched, _count(sampler), [sampler], repeatable)
