"""A kernel: a Python function, traced once for each signature and lowering."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch_keel.lang.arguments import Unpacker, from_memory, packed_size
from torch_keel.lang.control import Var, fault, when
from torch_keel.lang.ir import Function
from torch_keel.lang.scalars import cast
from torch_keel.lang.target import MOST_TRIPS, KernelError, Lowering, Target
from torch_keel.lang.trace import Trace
from torch_keel.lang.types import Type, i32, u32, u64
from torch_keel.lang.values import const, pure

Kernel = Callable[..., None]


class KernelBugError(AssertionError):
    """The checked lowering caught a kernel breaking a rule."""


@dataclass
class Traced:
    function: Function
    reads: set[Any]  # the names of the buffers
    writes: set[Any]
    in_memory: bool  # the arguments are too many to push: their block's address is pushed


def trace_kernel(
    kernel: Kernel, signature: Any, options: dict[str, Any], size: int, target: Target, lowering: Lowering
) -> Traced:
    """The argument block is: the first workgroup's number, the arguments, and where to report a fault.

    The indirect lowering pushes the block's address, and after it a copy of the first arguments, for their sizes.
    """
    if size > target.max_invocations:
        raise KernelError(f"{kernel.__name__}: workgroups of {size}, but this device has {target.max_invocations}")
    trace = Trace(kernel.__name__, size, target, lowering)

    def pushed(offset: int, type_: Type) -> Any:
        trace.function.pushed[offset] = type_
        return pure("pushed", type_, detail=offset)

    with trace.active():
        end = packed_size(signature)
        in_memory = lowering.indirect or end + 8 > target.push_bytes
        fetch = from_memory(pushed(8, u64)) if in_memory else pushed

        def fetch_size(offset: int, type_: Type) -> Any:
            is_pushed = lowering.indirect and offset + 8 + type_.bits // 8 <= target.push_bytes
            return pushed(offset + 8, type_) if is_pushed else fetch(offset, type_)

        trace.fault_address = lambda: fetch(end, u64)
        trace.group = pushed(0, trace.index) + cast(pure("group_id", u32), trace.index)
        if lowering.checked:
            trace.stray, trace.trips = Var(False), Var(const(0, i32))
        kernel(*Unpacker(fetch, (), fetch_size).build(signature), **options)
        if lowering.checked:
            with when(trace.stray.value):
                fault(KernelBugError, f"kernel {kernel.__name__} made an access out of bounds, or not aligned")
            with when(trace.trips.value > MOST_TRIPS):
                fault(KernelBugError, f"kernel {kernel.__name__} looped {{}} times: use passes", trace.trips.value)
    return Traced(trace.function, trace.reads, trace.writes, in_memory)
