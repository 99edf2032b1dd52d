"""Where an invocation is, and what the invocations of a workgroup do together."""

from __future__ import annotations

import operator
from collections.abc import Callable

from torch_keel import lang as k
from torch_keel.language._state import Extent, state
from torch_keel.language._values import Number, Value, alike, reals


def position() -> tuple[Value, ...]:
    """The coordinates in the launch's `grid`, as a tuple. All the invocations of a workgroup have the same."""
    found = state().position
    if found is None:
        raise k.KernelError("an elementwise function has no position: pass a `torch.arange` as another argument")
    return tuple(Value(each, below=Extent(None, axis)) for axis, each in enumerate(found))


def local_id() -> Value:
    """The invocation's number in its workgroup, from 0 up to `group_size()`."""
    state().require_groups("kl.local_id")
    return Value(k.local_id(), below=k.group_size())


def group_size() -> int:
    """How many invocations a workgroup has. It is a Python integer."""
    state().require_groups("kl.group_size")
    return k.group_size()


def barrier() -> None:
    """Waits for the whole workgroup. Each invocation then sees what the others wrote to shared memory and tensors."""
    state().meet("kl.barrier")
    k.buffer_barrier()


def _reduced(what: str, x: k.Value, combine: Callable[[k.Value, k.Value], k.Value], width: int | None) -> Value:
    now = state()
    now.meet(what)
    width = k.group_size() if width is None else width
    if type(width) is not int or not 0 < width <= k.group_size() or width & (width - 1):
        raise k.KernelError(f"`{what}` takes a width that is a power of two, up to `kl.group_size()`")
    (result,) = k.group_reduce([x], lambda a, b: [combine(a[0], b[0])], width)
    if width == k.group_size():
        now.agreed |= {id(part): part for part in (result.real, result.imag)}
    return Value(result)


def group_sum(x: Number, width: int | None = None) -> Value:
    """The sum over the workgroup, or over each run of `width` invocations in it. Each of them gets the result."""
    return _reduced("kl.group_sum", alike(x, at_least=0)[0], operator.add, width)


def group_max(x: Number, width: int | None = None) -> Value:
    """As `group_sum`, for the largest."""
    return _reduced("kl.group_max", reals("group_max", x)[0], k.maximum, width)


def group_min(x: Number, width: int | None = None) -> Value:
    """As `group_sum`, for the smallest."""
    return _reduced("kl.group_min", reals("group_min", x)[0], k.minimum, width)
