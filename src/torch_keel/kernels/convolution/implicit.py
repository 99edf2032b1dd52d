"""Convolution as a matrix product whose operand, the matrix of all patches, is never stored."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from torch_keel import lang as k
from torch_keel.kernels.convolution.window import Window, within
from torch_keel.kernels.elementwise import contiguous, copy
from torch_keel.kernels.gemm import Matrix, product
from torch_keel.kernels.gemm.tiles import uses_tensor_cores
from torch_keel.kernels.layout import divisors, dot, known, unravel
from torch_keel.kernels.matmul import scaled_sum
from torch_keel.runtime.plan import Plan
from torch_keel.runtime.view import View, dense_strides

_REUSED = 256  # pixels from which it pays to copy the weights into the order that the product reads them


class Patches(NamedTuple):
    """Pixels (image, *position) against a patch's items: (channel, *tap), or (*tap, channel) if channels are last."""

    buffer: Any
    strides: Any  # image, group, channel, *space
    inputs: Any
    outputs: Any
    channels: Any
    window: Window
    channels_last: bool
    pixels_are_outer: bool
    along_depth: bool
    width: int

    def _pixel(self, index: Any) -> tuple[Any, Any]:
        image, *output = unravel(index, self.outputs)
        corner = self.window.corner(output)
        return image * self.strides[0] + dot(corner, self.strides[3:]), corner

    def _item(self, index: Any) -> tuple[Any, Any]:
        tap, channel = divmod(index, self.channels) if self.channels_last else divmod(index, self.window.size)[::-1]
        reach = self.window.reach(self.window.tap(tap))
        return channel * self.strides[2] + dot(reach, self.strides[3:]), reach

    def at_outer(self, group: Any, outer: Any) -> Any:
        offset, at = self._pixel(outer) if self.pixels_are_outer else self._item(outer)
        return offset + group * self.strides[1], at

    def at_depth(self, depth: Any) -> Any:
        return self._item(depth) if self.pixels_are_outer else self._pixel(depth)

    def locate(self, outer: Any, depth: Any) -> tuple[Any, Any]:
        inside = True
        for a, b, size in zip(outer[1], depth[1], self.inputs):
            inside = within(a + b, size) & inside
        return outer[0] + depth[0], inside


def _is_channels_last(x: View) -> bool:
    return x.shape[2] > 1 and x.strides[2] == 1


def arranged(plan: Plan, x: View, window: Window) -> View:
    """Only whole vectors feed tensor cores quickly enough, and along the channels no padding breaks those."""
    wanted = uses_tensor_cores(plan.target, x.element) and window.size > 1 and x.shape[2] % 8 == 0
    if not wanted or _is_channels_last(x):
        return x
    return copy(plan, plan.empty(x.shape, x.element, dense_strides(x.shape, [0, *range(3, x.ndim), 1, 2])), x)


def _patches(x: View, outputs: tuple[int, ...], window: Window, pixels_are_outer: bool) -> Any:
    last, (images, groups, channels), space = _is_channels_last(x), x.shape[:3], x.strides[3:]
    if window.stays_inside(x.shape[3:], outputs):  # then the patches are a plain view
        pixels = [(images, x.strides[0]), *zip(outputs, (a * b for a, b in zip(space, window.stride)))]
        items = [*zip(window.taps, window.reach(space))]
        items.insert(len(items) if last else 0, (channels, x.strides[2]))
        outer, depth = (pixels, items) if pixels_are_outer else (items, pixels)
        shape, strides = zip((groups, x.strides[1]), *outer, *depth)
        return Matrix.of(x.restride(shape, strides, -dot(window.padding, space)), 1, len(outer))
    width = x.width(2, 8) if last else 1
    strides = (
        x.strides[0],
        x.strides[1] if groups > 1 else k.Const(0),
        known(x.strides[2]),
        *space[:-1],
        known(space[-1]),
    )
    return Patches(
        *(x, strides, x.shape[3:], divisors((0, *outputs)), k.Divisor(channels) if last else None),
        *(window, last, pixels_are_outer, last == pixels_are_outer, k.Const(width if width >= 4 else 1)),
    )


def _in_patch_order(weight: View, x: View) -> View:
    return weight.movedim(2, -1) if _is_channels_last(x) else weight


def _channels_first(y: View) -> View:
    return y.movedim(0, 2)  # [group, channel, image, *space]


def forward(plan: Plan, y: View, x: View, weight: View, bias: View | None, window: Window) -> None:
    x = arranged(plan, x, window)
    weight, depth = _in_patch_order(weight, x), math.prod(weight.shape[2:])
    if Matrix.of(weight, 1, 1).width == 1 and depth % 4 == 0 and y.shape[0] * math.prod(y.shape[3:]) >= _REUSED:
        weight = contiguous(plan, weight)
    operands = Matrix.of(weight, 1, 1), _patches(x, y.shape[3:], window, True)
    addend = bias and _channels_first(bias.expand(y.shape))
    product(plan, [_channels_first(y)], (1, 1), *operands, depth, scaled_sum, (None, addend, None))


def weight_gradient(plan: Plan, weight: View, y: View, x: View, window: Window) -> None:
    x = arranged(plan, x, window)
    operands = Matrix.of(_channels_first(y), 1, 1), _patches(x, y.shape[3:], window, False)
    target = _in_patch_order(weight, x)
    staged = target if target.is_contiguous else plan.empty(target.shape, target.element)
    product(plan, [staged], (1, 1), *operands, y.shape[0] * math.prod(y.shape[3:]))
    if staged is not target:
        copy(plan, target, staged)
