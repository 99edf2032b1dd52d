"""Binary search."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch_keel import lang as k


def bisect(length: Any, is_before: Callable[[Any], Any]) -> Any:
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
