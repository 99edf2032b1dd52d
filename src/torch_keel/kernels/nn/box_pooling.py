"""Pooling over whole pixels inside boxes: the largest of each bin, or the mean of a channel that is the bin's own."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from torch_keel import lang as k
from torch_keel.kernels.general.coordinates import Strided
from torch_keel.kernels.general.functions import Term
from torch_keel.kernels.general.reduce import fold
from torch_keel.kernels.general.reducers import ArgExtreme, Sum
from torch_keel.kernels.nn.boxes import by_bin, image_of, pixel_number
from torch_keel.kernels.nn.spreading import Touch, spread
from torch_keel.lang import Size, Sizes, State, Value, Values, maths
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View

_LOWEST = -3.4028234663852886e38  # what torchvision gives a bin in which nothing is larger


class Bins(NamedTuple):
    """Regions whose corners are rounded to pixels, cut into bins that may overlap."""

    rois: Strided  # [region, 5]: the image's number, and a box
    scale: Value
    shape: Sizes  # of the images: how many, height and width
    bins: Sizes
    extra: float  # 1 if a box includes its far edge
    spared: float = 0.0  # rows and columns at the image's far edge that no bin reaches

    def _side(self, roi: Value, axis: int, place: Value) -> tuple[Value, Value]:
        """A bin's first pixel, and how many it has."""
        type_, index = self.scale.type, k.index_type()
        with k.exact():
            corners = [self.rois.get([roi, i - axis]) * self.scale for i in (2, 4)]
            start, end = (k.copysign(k.native("floor", abs(x) + 0.5), x) for x in corners)
            length = k.greatest(end - start + k.cast(self.extra, type_), 1.0)
            step = maths.divide(length, k.cast(self.bins[axis], type_))
            edges = k.native("floor", k.cast(place, type_) * step), k.native("ceil", k.cast(place + 1, type_) * step)
        most = k.cast(self.shape[1 + axis], type_) - k.cast(self.spared, type_)
        low, high = (k.cast(k.where(k.isnan(x + start), 0.0, maths.clamp(x + start, 0.0, most)), index) for x in edges)
        return low, k.greatest(high - low, 0)

    def pixel(self, roi: Value, bins: Values, position: Value) -> tuple[Value, Value, Value, Value]:
        """The image, the row and the column of one of a bin's pixels, and how many it has."""
        image, valid = image_of(self.rois, roi, self.shape[0])
        (top, height), (left, width) = (self._side(roi, axis, bins[axis]) for axis in range(2))
        down, across = divmod(position, k.greatest(width, 1))
        return image, top + down, left + across, k.where(valid, height * width, 0)


@dataclass(frozen=True)
class _LargestPixel(ArgExtreme):
    """Items bring their own positions."""

    def start(self, item: Values, position: Size) -> State:  # type: ignore[override]
        return super().start(*item)


def _candidate(at: Values, position: Value, x: Strided, bins: Bins) -> Term:
    image, row, column, area = bins.pixel(at[0], at[2:], position)
    value = x.get([image, at[1], row, column], position < area)
    counts = (position < area) & (value > _LOWEST) & ~k.isnan(value)
    nothing = k.where(area > 0, k.const(_LOWEST, value.type), 0.0)
    return (k.where(counts, value, nothing), k.where(counts, row * bins.shape[2] + column, -1)), True


def largest(plan: Plan, out: View, pixels: View, x: View, bins: Bins, most: int) -> None:
    """`most` bounds a bin's pixels. `pixels` says where in its image each result is, or -1."""
    fold(plan, _LargestPixel(x.element.type, True), [out, pixels], most, _candidate, Strided.of(x), bins, cost=80)


def _share(at: Values, position: Value, x: Strided, bins: Bins) -> Term:
    image, row, column, area = bins.pixel(at[0], at[2:], position)
    value = x.get([image, *at[1:], row, column], position < area)
    return value / k.cast(area, value.type), position < area


def mean(plan: Plan, out: View, x: View, bins: Bins, most: int) -> None:
    fold(plan, Sum(x.element.type), [out], most, _share, Strided.of(by_bin(x, out, True)), bins, cost=80)


def _touched(point: Values, bins: Bins) -> list[Touch]:
    image, row, column, area = bins.pixel(point[0], point[1:3], point[3])
    pixel = pixel_number([image, *point[1:3], row, column], [*bins.bins, *bins.shape[1:]])
    return [(pixel, 1 / k.cast(k.greatest(area, 1), bins.scale.type), point[3] < area)]


def mean_gradient(plan: Plan, out: View, grad: View, bins: Bins, most: int, repeatable: bool) -> None:
    count, channels, *sides = grad.shape
    by_pixel = grad.movedim(1, -1).unsqueeze(3).expand((count, *sides, most, channels))
    spread(plan, by_bin(out, grad, True), by_pixel, _touched, 1, [bins], repeatable)
