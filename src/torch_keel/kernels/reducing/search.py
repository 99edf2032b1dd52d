"""Binary search."""

from __future__ import annotations

from collections.abc import Callable

from torch_keel import lang as k
from torch_keel.lang import Size, Value


def bisect(length: Size, is_before: Callable[[Value], Value]) -> Value:
    """The first position, up to `length`, that is not before what is sought."""
    low, high = k.var(0, k.index_type()), k.var(length, k.index_type())
    with k.forever():
        start, end = low.value, high.value
        k.break_if(start >= end)
        middle = start + ((end - start) >> 1)
        low.value, high.value = k.where(is_before(middle), (middle + 1, end), (start, middle))
    return low.value


def bisect_cost(length: int) -> int:
    return 8 * length.bit_length()
