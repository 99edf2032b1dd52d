"""Boxes, as (left, top, right, bottom): suppressing those that overlap a better one, and pooling inside them."""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

from torch_keel import lang as k
from torch_keel.kernels.general.coordinates import Strided, ceil_div, pieces
from torch_keel.kernels.general.elementwise import generate
from torch_keel.kernels.general.functions import Term
from torch_keel.kernels.general.reduce import fold
from torch_keel.kernels.general.reducers import Sum
from torch_keel.kernels.nn.spreading import Touch, spread
from torch_keel.lang import Buffer, Size, Sizes, Value, Values, maths
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View

_BLOCKS_AT_A_TIME = 8  # or one. So a few plans serve any number of boxes
_WORD = 32  # bits


def _collide(boxes: Strided, i: Value, j: Value, threshold: Value) -> Value:
    a, b = ([boxes.get([box, side]) for side in range(4)] for box in (i, j))
    with k.exact():
        width, height = (k.greatest(k.least(a[n + 2], b[n + 2]) - k.greatest(a[n], b[n]), 0.0) for n in range(2))
        areas, shared = [(box[2] - box[0]) * (box[3] - box[1]) for box in (a, b)], width * height
        return maths.divide(shared, areas[0] + areas[1] - shared) > threshold


def _hit_by_earlier(at: Values, i: Value, boxes: Strided, dropped: Buffer, first: Value, threshold: Value) -> Term:
    hit = k.var(False)
    with k.when(~dropped[i]):
        hit.value = _collide(boxes, i, first + at[0], threshold)
    return hit.value, True


def _rivals(at: Values, boxes: Strided, block: int, threshold: Value) -> Value:
    """For a box, one word of bits that say which earlier boxes of its block it collides with."""
    box, word = at
    first, bits = box - box % block + word * _WORD, k.var(k.const(0, k.u32))
    with k.loop(first, k.least(first + _WORD, box)) as other:
        with k.when(_collide(boxes, other, box, threshold)):
            bits.value |= k.const(1, k.u32) << k.cast(other - first, k.u32)
    return bits.value


def _settle(rivals: Strided, dropped: Buffer, count: Value) -> None:
    """One workgroup goes through its boxes in order."""
    me, gone = k.local_id(), k.shared(k.boolean, k.group_size())
    gone[me] = dropped.get(me, me < count, True)
    with k.loop(0, count, _WORD) as first:
        bits = rivals.get([me, first // _WORD], me < count, 0)
        with k.loop(first, k.least(first + _WORD, count)) as i:
            k.barrier()
            with k.when((((bits >> k.cast(i - first, k.u32)) & 1) != 0) & ~gone[i]):
                gone[me] = True
    with k.when(me < count):
        dropped[me] = gone[me]


def suppress(plan: Plan, dropped: View, boxes: View, start: int, threshold: float) -> int:
    """Marks which of the boxes, given best first, are dropped: some from `start` on. Gives where to start next.

    They go a block at a time. A block is tested against all earlier survivors, and then its boxes against each other.
    """
    size, limit = plan.target.group_size(), k.Scalar(threshold, boxes.element.type)
    left = boxes.shape[0] - start
    count = _BLOCKS_AT_A_TIME * size if left >= _BLOCKS_AT_A_TIME * size else min(left, size)
    rivals, mine = plan.empty((count, ceil_div(size, _WORD)), k.uint32), Strided.of(boxes.narrow(0, start, count))
    generate(plan, _rivals, [rivals], mine, k.Const(size), limit, cost=50 * _WORD)
    for skipped, length in pieces(count, size) if count > size else [(0, count)]:
        first = start + skipped
        block = dropped.narrow(0, first, length)
        if first:
            fold(
                plan, Sum(k.boolean), [block], first, _hit_by_earlier, Strided.of(boxes), dropped, first, limit, cost=50
            )
        plan.launch(_settle, 1, size, Strided.of(rivals.narrow(0, skipped, length)), block, length, cost=8 * length)
    return start + count


def image_of(rois: Strided, roi: Value, batch: Size) -> tuple[Value, Value]:
    """The number of a region's image, and whether there is one."""
    image = k.cast(rois.get([roi, 0]), k.i64)
    valid = (image >= 0) & (image < batch)
    with k.when(~valid):
        k.fault(IndexError, "region {} names image {}, but the batch has {}", roi, image, batch)
    return k.cast(image, k.index_type()), valid


def by_bin(x: View, pooled: View, sensitive: bool) -> View:
    """Images as [batch, channel, row of bins, column of bins, height, width]. If `sensitive`, bins share no channel."""
    if sensitive:
        return x.unflatten(1, pooled.shape[1:])
    return x.unsqueeze(2).unsqueeze(2).expand((x.shape[0], *pooled.shape[1:], *x.shape[2:]))


def pixel_number(coordinates: Values, sizes: Sizes) -> Value:
    """In row-major order, given the sizes of all axes but the first."""
    number = coordinates[0]
    for coordinate, size in zip(coordinates[1:], sizes):
        number = number * size + coordinate
    return number


class Regions(NamedTuple):
    """Each region is cut into bins, and a bin is the mean of a grid of bilinear samples."""

    rois: Strided  # [region, 5]: the image's number, and a box
    scale: Value
    shape: Sizes  # of the images: how many, height and width
    bins: Sizes
    ratio: Size  # samples along each side of a bin; if not positive, about one for each pixel
    aligned: bool
    sensitive: bool  # see `by_bin`

    def _side(self, roi: Value, axis: int) -> tuple[Value, Value, Value]:
        """The region's start, a bin's length, and its number of samples."""
        with k.exact():
            start, end = (self.rois.get([roi, i - axis]) * self.scale - 0.5 * self.aligned for i in (2, 4))
        length = end - start if self.aligned else k.greatest(end - start, 1.0)
        step = maths.divide(length, k.cast(self.bins[axis], length.type))
        natural = k.cast(k.greatest(k.native("ceil", step), 0.0), k.index_type())
        return start, step, k.where(self.ratio > 0, self.ratio, natural)

    def taps(self, roi: Value, bins: Values, sample: Value) -> tuple[Value, list[tuple[Value, Value, Value, Value]]]:
        """The image, and four of (row, column, weight, whether it counts)."""
        image, valid = image_of(self.rois, roi, self.shape[0])
        sides = [self._side(roi, axis) for axis in range(2)]
        total = sides[0][2] * sides[1][2]
        valid &= sample < total
        axes = []
        within = divmod(sample, k.greatest(sides[1][2], 1))
        for (start, step, count), place, i, size in zip(sides, bins, within, self.shape[1:]):
            type_ = start.type
            at = start + k.cast(place, type_) * step + (k.cast(i, type_) + 0.5) * step / k.cast(count, type_)
            valid &= (at >= -1) & (at <= k.cast(size, type_)) & ~k.isnan(at)
            at = k.where(valid, maths.clamp(at, 0.0, k.cast(size - 1, type_)), 0.0)
            low = k.least(k.cast(at, k.index_type()), size - 1)
            fraction = at - k.cast(low, type_)
            axes.append([(low, 1 - fraction), (k.least(low + 1, size - 1), fraction)])
        share = 1 / k.cast(k.greatest(total, 1), self.scale.type)
        corners = itertools.product(*axes)
        return image, [(y, x, a * b * share, valid) for (y, a), (x, b) in corners]

    def has_no_samples(self, roi: Value) -> Value:
        across, down = (k.native("ceil", self._side(roi, axis)[1]) for axis in range(2))
        return (across * down == 0) & (self.ratio <= 0)


def _bin_sample(at: Values, sample: Value, x: Strided, regions: Regions) -> Term:
    image, taps = regions.taps(at[0], at[2:], sample)
    total = sum(x.get([image, *at[1:], row, column], valid) * weight for row, column, weight, valid in taps)
    # torchvision's ps_roi_align divides by the number of samples even if there are none.
    return k.where(regions.sensitive and regions.has_no_samples(at[0]), math.nan, total), True


def align(plan: Plan, out: View, x: View, regions: Regions, samples: int) -> None:
    """`samples` is the most that any bin has."""
    images = Strided.of(by_bin(x, out, regions.sensitive))
    fold(plan, Sum(x.element.type), [out], samples, _bin_sample, images, regions, cost=120)


def _touched(point: Values, regions: Regions) -> list[Touch]:
    image, taps = regions.taps(point[0], point[1:3], point[3])
    plane = pixel_number([image, *point[1:3]], regions.bins) if regions.sensitive else image
    return [(pixel_number([plane, y, x], regions.shape[1:]), weight, valid) for y, x, weight, valid in taps]


def align_gradient(plan: Plan, out: View, grad: View, regions: Regions, samples: int, repeatable: bool) -> None:
    count, channels, *bins = grad.shape
    by_sample = grad.movedim(1, -1).unsqueeze(3).expand((count, *bins, samples, channels))
    spread(plan, by_bin(out, grad, True) if regions.sensitive else out, by_sample, _touched, 4, [regions], repeatable)
