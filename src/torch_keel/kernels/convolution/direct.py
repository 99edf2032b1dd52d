"""Convolution as plain sums, for depthwise and other thin layers, where a tile would be nearly empty.

Loads bound these kernels. So a large one takes a few rows at once, for all of a group's outputs, and neighbouring rows
share the inputs under a column of taps. A row is a step along the first axis of space.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from torch_keel import lang as k
from torch_keel.kernels.convolution.window import Cover, Window
from torch_keel.kernels.gemm.matmul import scaled_sum
from torch_keel.kernels.general.coordinates import Divisors, Strided, ceil_div, divisors, unravel
from torch_keel.kernels.general.functions import Term
from torch_keel.kernels.general.reduce import fold
from torch_keel.kernels.general.reducers import Sum
from torch_keel.lang import Size, Sizes, Value, Values
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View

_MOST_ROWS = 8
_FILLS_A_CORE = 2048  # outputs
_LONGEST_COLUMN = 32  # taps
_FEW_TAPS = 25
_MOST_UNROLLED = 256  # multiplications


@dataclass(frozen=True)
class _Part:
    """What one term covers: rows, output channels, and taps along the first few axes."""

    rows: int
    made: int
    taps: tuple[int, ...]

    @property
    def size(self) -> int:
        return self.rows * self.made * math.prod(self.taps)

    def each_tap(self) -> list[tuple[int, ...]]:
        return list(itertools.product(*map(range, self.taps)))


def _reader(x: Strided, place: Sizes, output: Values, sizes: Values, window: Window) -> Callable[..., Value]:
    """The input under some taps, a few rows on from an output. Each is loaded once."""
    corner, loaded = window.corner(output), {}

    def read(row: int, near: Sequence[int], rest: Sizes) -> Value:
        down, *across = window.reach([*near, *rest])
        down += row * window.stride[0]
        key = (down, *near[1:]) if near else row
        if key not in loaded:
            seen, inside = window.moved(corner, [down, *across], sizes)
            loaded[key] = x.get([*place, *seen], inside)
        return loaded[key]

    return read


def _forward_term(
    at: Values, position: Size, x: Strided, weight: Strided, sizes: Values, start: Value, window: Window, part: _Part
) -> Term:
    image, group, first, block, *across = at
    channel, *rest = unravel(position, window.taps[len(part.taps) :])
    read = _reader(x, [image, group, channel], [start + block * part.rows, *across], sizes, window)
    weights = [
        {near: weight.get([group, first + made, channel, *near, *rest]) for near in part.each_tap()}
        for made in range(part.made)
    ]
    pairs = itertools.product(weights, range(part.rows))
    return tuple(_dot([(read(row, near, rest), w) for near, w in some.items()]) for some, row in pairs), True


def _dot(pairs: Sequence[tuple[Value, Value]]) -> Value:
    (a, b), *others = pairs
    return functools.reduce(lambda total, pair: total + pair[0] * pair[1], others, a * b)


def _is_large(plan: Plan, y: View) -> bool:
    return y.element.type.bits <= 32 and y.numel >= _FILLS_A_CORE * plan.target.parallel


def _most_sums(target: k.Target) -> int:
    """How many sums an invocation may keep. Adding one up across lanes takes about nine registers and a shared word."""
    return min(target.registers // 9, target.shared_memory // (4 * target.group_size()))


def forward(plan: Plan, y: View, x: View, weight: View, bias: View | None, window: Window) -> None:
    made, rows = y.shape[2:4]
    whole = _Part(1, 1, ())
    if _is_large(plan, y) and window.taps[0] <= _LONGEST_COLUMN:
        blocks = ceil_div(rows, min(_MOST_ROWS, _most_sums(plan.target) // made))
        whole = _Part(ceil_div(rows, blocks), made, window.taps[:1])

    def in_blocks(view: View, start: int, count: int, part: _Part) -> View:
        """As [image, group, first channel, block, *across, channel, row]."""
        view = view.expand(y.shape).narrow(3, start, count).unflatten(3, (count // part.rows, part.rows))
        return view.unflatten(2, (made // part.made, part.made)).movedim(3, -1).movedim(4, -1)

    ragged = rows % whole.rows
    for start, count, part in ((0, rows - ragged, whole), (rows - ragged, ragged, replace(whole, rows=ragged))):
        if not count:
            continue
        length = math.prod(weight.shape[2:]) // math.prod(part.taps)
        fold(
            plan,
            Sum(x.element.type, part.made * part.rows),
            [in_blocks(y, start, count, part)],
            k.Const(length) if length * part.size <= _MOST_UNROLLED else length,
            _forward_term,
            *(Strided.of(x), Strided.of(weight), window.bounds(x.shape[3:]), start, window, part),
            finish=scaled_sum,
            finish_args=(None, bias and in_blocks(bias, start, count, part), None),
            cost=10 + 2 * part.size,
            together=2,
        )


def _weight_term(
    at: Values,
    position: Value,
    y: Strided,
    x: Strided,
    pixels: Divisors,
    sizes: Values,
    rows: Value | None,
    window: Window,
    part: _Part,
) -> Term:
    """`rows` is given if the last block has too few."""
    group, first, channel, *rest = at
    image, block, *across = unravel(position, pixels)
    top = block * part.rows
    read = _reader(x, [image, group, channel], [top, *across], sizes, window)
    exists = [rows is None or row == 0 or top + row < rows for row in range(part.rows)]
    grads = [
        [y.get([image, group, first + made, top + row, *across], exists[row]) for row in range(part.rows)]
        for made in range(part.made)
    ]
    # Past the last row there may be inputs, and zero times an infinite one is not zero.
    inputs = [[read(row, near, rest) for row in range(part.rows)] for near in part.each_tap()]
    inputs = [[item if real is True else k.where(real, item, 0) for item, real in zip(some, exists)] for some in inputs]
    return tuple(_dot(list(zip(*pair))) for pair in itertools.product(grads, inputs)), True


def _for_weights(plan: Plan, y: View, window: Window) -> _Part:
    if y.element.type.bits > 32:
        return _Part(1, 1, ())
    most = _most_sums(plan.target)
    taps = window.taps if window.size <= min(most, _FEW_TAPS) else window.taps[:1] if window.taps[0] <= most else ()
    made = y.shape[2] if y.shape[2] * math.prod(taps) <= most else 1
    rows = _MOST_ROWS // (1 if window.taps[0] > 5 else 2) if taps and _is_large(plan, y) else 1
    return _Part(min(rows, y.shape[3]), made, taps)


def weight_gradient(plan: Plan, weight: View, y: View, x: View, window: Window) -> None:
    part, adjacent = _for_weights(plan, y, window), y.strides[-1] == 1
    pixels = (y.shape[0], ceil_div(y.shape[3], part.rows), *y.shape[4:])
    # As [group, first channel, input channel, *other taps, channel, *the part's taps].
    target, near = weight.unflatten(1, (y.shape[2] // part.made, part.made)), range(4, 4 + len(part.taps))
    target = target.permute([0, 1, 3, *range(near.stop, target.ndim), 2, *near])
    rows = y.shape[3] if y.shape[3] % part.rows else None
    fold(
        plan,
        Sum(x.element.type, part.size // part.rows),
        [target],
        math.prod(pixels),
        _weight_term,
        *(Strided.of(y), Strided.of(x), divisors(pixels), window.bounds(x.shape[3:]), rows, window, part),
        adjacent=adjacent,
        cost=10 + 3 * part.size,
        together=1 + len(part.taps),
        order=None if adjacent else [*range(3, target.ndim), 0, 1, 2],  # channels are neighbours in the images
    )


def _input_term(at: Values, position: Value, y: Strided, weight: Strided, cover: Cover) -> Term:
    image, group, channel, *place = at
    made, number = divmod(position, cover.size)
    output, exists = cover.candidate(place, number)
    tap, sees = cover.tap(place, output)
    counts = exists & sees
    return y.get([image, group, made, *output], counts) * weight.get([group, made, channel, *tap], counts), True


def input_gradient(plan: Plan, x: View, y: View, weight: View, bias: View | None, window: Window) -> None:
    """Each input gathers from the outputs that saw it. That is one launch, whatever the stride."""
    cover = Cover.of(window, y.shape[3:])
    arguments = (y.shape[2] * cover.size, _input_term, Strided.of(y), Strided.of(weight), cover)
    fold(plan, Sum(x.element.type), [x], *arguments, finish=scaled_sum, finish_args=(None, bias, None), cost=30)
