"""Convolution as a matrix product whose operand, the matrix of all patches, is never stored."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from torch_keel import lang as k
from torch_keel.kernels.convolution.window import Window, all_within
from torch_keel.kernels.gemm import Matrix, product
from torch_keel.kernels.gemm.matmul import scaled_sum
from torch_keel.kernels.gemm.operands import Operand
from torch_keel.kernels.gemm.tiles import uses_tensor_cores
from torch_keel.kernels.general.coordinates import Divisors, ceil_div, divisors, dot, known, unravel
from torch_keel.kernels.general.elementwise import contiguous, copy, fill
from torch_keel.lang import Buffer, Condition, QuickDivisor, Sizes, Value
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View, dense_strides

_VECTOR, _WORTH_PADDING = 8, 16  # channels
_REUSED = 256  # pixels from which it pays to copy the weights into the order that the product reads them


_Part = tuple[Value, Sizes]  # what a pixel or an item adds to the offset, and to the position in the image


class Patches(NamedTuple):
    """Pixels (image, *position) against a patch's items: (channel, *tap), or (*tap, channel) if channels are last."""

    buffer: Buffer
    strides: Sizes  # image, group, channel, *space
    inputs: Sizes
    outputs: Divisors
    channels: QuickDivisor | None  # given if they are last
    window: Window
    pixels_are_outer: bool
    along_depth: bool
    width: int

    def _pixel(self, index: Value) -> _Part:
        image, *output = unravel(index, self.outputs)
        corner = self.window.corner(output)
        return image * self.strides[0] + dot(corner, self.strides[3:]), corner

    def _item(self, index: Value) -> _Part:
        tap, channel = divmod(index, self.channels) if self.channels else divmod(index, self.window.size)[::-1]
        reach = self.window.reach(self.window.tap(tap))
        return channel * self.strides[2] + dot(reach, self.strides[3:]), reach

    def at_outer(self, group: Value, outer: Value) -> _Part:
        offset, at = self._pixel(outer) if self.pixels_are_outer else self._item(outer)
        return offset + group * self.strides[1], at

    def at_depth(self, depth: Value) -> _Part:
        return self._item(depth) if self.pixels_are_outer else self._pixel(depth)

    def locate(self, outer: _Part, depth: _Part) -> tuple[Value, Condition]:
        inside = all_within((a + b for a, b in zip(outer[1], depth[1])), self.inputs)
        return outer[0] + depth[0], inside


def _is_channels_last(x: View) -> bool:
    return x.shape[2] > 1 and x.strides[2] == 1


def _padded(plan: Plan, view: View, channels: int, order: Sequence[int]) -> View:
    """A copy with zeros for more channels."""
    shape = (*view.shape[:2], channels, *view.shape[3:])
    whole, real = plan.empty(shape, view.element, dense_strides(shape, order)), view.shape[2]
    if channels > real:
        fill(plan, whole.narrow(2, real, channels - real), 0)
    copy(plan, whole.narrow(2, 0, real), view)
    return whole


def arranged(plan: Plan, x: View, window: Window) -> View:
    """For tensor cores, a copy with its channels last. They need vector loads, which along a row would meet padding.

    The result may have more channels, which are zeros.
    """
    channels = ceil_div(x.shape[2], _VECTOR) * _VECTOR
    is_whole = channels == x.shape[2]
    wanted = uses_tensor_cores(plan.target, x.element) and window.size > 1 and (is_whole or channels > _WORTH_PADDING)
    if not wanted or (is_whole and _is_channels_last(x)):
        return x
    return _padded(plan, x, channels, [0, *range(3, x.ndim), 1, 2])


def _patches(x: View, outputs: tuple[int, ...], window: Window, pixels_are_outer: bool) -> Operand:
    last, (images, groups, channels), space = _is_channels_last(x), x.shape[:3], x.strides[3:]
    if window.stays_inside(x.shape[3:], outputs):  # then the patches are a plain view
        pixels = [(images, x.strides[0]), *zip(outputs, (a * b for a, b in zip(space, window.stride)))]
        items = [*zip(window.taps, window.reach(space))]
        items.insert(len(items) if last else 0, (channels, x.strides[2]))
        outer, depth = (pixels, items) if pixels_are_outer else (items, pixels)
        shape, strides = zip((groups, x.strides[1]), *outer, *depth)
        return Matrix.of(x.restride(shape, strides, -k.as_int(dot(window.padding, space))), 1, len(outer))
    width = x.width(2, 8, least=4) if last else 1
    strides = (
        x.strides[0],
        x.strides[1] if groups > 1 else k.Const(0),
        known(x.strides[2]),
        *space[:-1],
        known(space[-1]),
    )
    inputs = window.bounds(x.shape[3:])
    return Patches(
        *(k.passed(x), strides, inputs, divisors((0, *outputs)), k.passed(k.Divisor(channels)) if last else None),
        *(window, pixels_are_outer, last == pixels_are_outer, k.Const(width)),
    )


def _in_patch_order(weight: View, x: View) -> View:
    return weight.movedim(2, -1) if _is_channels_last(x) else weight


def _channels_first(y: View) -> View:
    return y.movedim(0, 2)  # [group, channel, image, *space]


def forward(plan: Plan, y: View, x: View, weight: View, bias: View | None, window: Window) -> None:
    x = arranged(plan, x, window)
    if x.shape[2] > weight.shape[2]:
        weight = _padded(plan, weight, x.shape[2], [0, 1, *range(3, x.ndim), 2])
    weight, depth = _in_patch_order(weight, x), math.prod(weight.shape[2:])
    if Matrix.of(weight, 1, 1).width == 1 and depth % 4 == 0 and y.shape[0] * math.prod(y.shape[3:]) >= _REUSED:
        weight = contiguous(plan, weight)
    operands = Matrix.of(weight, 1, 1), _patches(x, y.shape[3:], window, True)
    addend = bias and _channels_first(bias.expand(y.shape))
    product(plan, [_channels_first(y)], (1, 1), *operands, depth, scaled_sum, (None, addend, None))


def scatter_patches(plan: Plan, x: View, y: View, weight: View, bias: View | None, window: Window) -> None:
    """The input's gradient where the patches tile the input: one product, of pixels by a patch's items."""
    pixels, taps = range(3, 2 * y.ndim - 3, 2), range(4, 2 * y.ndim - 3, 2)

    def by_patch(view: View) -> View:
        for axis in reversed(range(3, x.ndim)):
            view = view.unflatten(axis, (y.shape[axis], window.taps[axis - 3]))
        return view.permute([1, 0, *pixels, *((*taps, 2) if _is_channels_last(x) else (2, *taps))])

    above = Matrix.of(y.movedim(2, -1).transpose(0, 1), 1, y.ndim - 2)
    items = Matrix.of(_in_patch_order(weight, x).movedim(1, -1), 1, y.ndim - 2)
    addend = bias and by_patch(bias.expand(x.shape))
    product(plan, [by_patch(x)], (1, y.ndim - 2), above, items, y.shape[2], scaled_sum, (None, addend, None))


def weight_gradient(plan: Plan, weight: View, y: View, x: View, window: Window) -> None:
    x = arranged(plan, x, window)
    operands = Matrix.of(_channels_first(y), 1, 1), _patches(x, y.shape[3:], window, False)
    target = _in_patch_order(weight, x)
    shape = (*target.shape[:-1], target.shape[-1] + x.shape[2] - weight.shape[2])
    staged = target if target.is_contiguous and shape == target.shape else plan.empty(shape, target.element)
    product(plan, [staged], (1, 1), *operands, y.shape[0] * math.prod(y.shape[3:]))
    if staged is not target:
        copy(plan, target, staged.narrow(-1, 0, target.shape[-1]))
