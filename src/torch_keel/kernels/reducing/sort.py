"""Sorting and selecting along an axis of any real element. NaN is the largest, and equal values keep their order."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torch_keel import lang as k
from torch_keel.kernels.general.coordinates import Strided
from torch_keel.kernels.general.elementwise import as_bits, elementwise, generate
from torch_keel.kernels.reducing.select import ranked, smallest
from torch_keel.lang import Condition, Value, Values
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View

_INFINITIES = {k.float16: 0x7C00, k.bfloat16: 0x7F80, k.float32: 0xFF << 23, k.float64: 0x7FF << 52}
_SIGNED = (k.int8, k.int16, k.int32, k.int64)


class _Coding(NamedTuple):
    """Converts between an element's bits and an unsigned key that sorts alike. It needs no float arithmetic."""

    element: k.Element
    flip: Value  # all ones, for descending order

    @classmethod
    def of(cls, element: k.Element, descending: bool) -> _Coding:
        flip = (1 << (8 * element.size)) - 1 if descending else 0
        return cls(element, k.passed(k.Scalar(flip, _key_element(element).type)))

    @property
    def sign(self) -> int:
        return 1 << (8 * self.element.size - 1)

    def key(self, bits: Value) -> Value:
        key, sign, ones = k.cast(bits, self.flip.type), self.sign, 2 * self.sign - 1
        if self.element in _INFINITIES:
            size = key & (sign - 1)
            key = k.where((key >= sign) & (size != 0), key ^ ones, key | sign)
            key = k.where(size > _INFINITIES[self.element], ones, key)
        elif self.element in _SIGNED:
            key = key ^ sign
        return key ^ self.flip

    def bits(self, key: Value) -> tuple[Value, Condition]:
        """Also says whether the key has lost something: a zero's sign, or which NaN it was."""
        key, sign, ones = key ^ self.flip, self.sign, 2 * self.sign - 1
        if self.element in _INFINITIES:
            return key ^ k.where(key >= sign, k.const(sign, key.type), ones), (key == sign) | (key == ones)
        return key ^ sign if self.element in _SIGNED else key, False


def _key_element(element: k.Element) -> k.Element:
    return k.uint64 if element.size == 8 else k.uint32


def _key(bits: Value, coding: _Coding) -> Value:
    return coding.key(bits)


def _keys(plan: Plan, x: View, axis: int, descending: bool) -> View:
    """As [row, position]."""
    moved = x.movedim(axis, -1)
    keys = plan.empty(moved.shape, _key_element(x.element))
    elementwise(plan, _key, [keys], [as_bits(moved), _Coding.of(x.element, descending)])
    return keys.view(x.numel // x.shape[axis], x.shape[axis])


def _result(at: Values, x: Strided, keys: Strided, order: Strided, coding: _Coding) -> tuple[Value, Value]:
    position = order.get(at)
    bits, lossy = coding.bits(keys.get(at))
    if lossy is not False:
        bits = k.where(lossy, k.cast(x.get([*at[:-1], k.cast(position, k.index_type())], lossy), bits.type), bits)
    return bits, position


def _deliver(
    plan: Plan, values: View, indices: View, x: View, axis: int, descending: bool, found: Sequence[View]
) -> None:
    """`found` has the keys and their positions, of which the outputs take the first."""
    values, indices, x = (view.movedim(axis, -1) for view in (values, indices, x))
    keys, order = (Strided.of(view.view(*x.shape[:-1], view.shape[1])) for view in found)
    coding = _Coding.of(x.element, descending)
    generate(plan, _result, [as_bits(values), indices], Strided.of(as_bits(x)), keys, order, coding)


def sort(plan: Plan, values: View, indices: View, x: View, axis: int = -1, descending: bool = False) -> None:
    """Writes the values in order, and where they were. Outputs that are shorter than `x` take the first few."""
    if not values.numel:
        return
    keys, bits, count = _keys(plan, x, axis, descending), 8 * x.element.size, values.shape[axis]
    _deliver(plan, values, indices, x, axis, descending, smallest(plan, keys, bits, count))


def select(plan: Plan, values: View, indices: View, x: View, axis: int, ranks: View) -> None:
    """What `sort` would put at each row's rank. The outputs and `ranks` have the shape of `x`, with 1 on the axis."""
    if values.numel:
        ranks = ranks.movedim(axis, -1).view(ranks.numel)
        found = ranked(plan, _keys(plan, x, axis, False), 8 * x.element.size, ranks)
        _deliver(plan, values, indices, x, axis, False, found)
