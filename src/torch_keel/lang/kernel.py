"""A kernel: a Python function, traced once for each signature and lowering."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from torch_keel.lang.addressing import use_addresses
from torch_keel.lang.bindings import use_bindings
from torch_keel.lang.control import Var, fault, when
from torch_keel.lang.ir import Function, Name
from torch_keel.lang.narrow import use_whole_words
from torch_keel.lang.pairs import use_pairs
from torch_keel.lang.scalars import cast
from torch_keel.lang.target import MOST_TRIPS, KernelError, Lowering, Target
from torch_keel.lang.trace import Trace
from torch_keel.lang.types import i32, u32
from torch_keel.lang.unpacking import Unpacker
from torch_keel.lang.values import const, emit, pure

Kernel = Callable[..., None]


class KernelBugError(AssertionError):
    """The checked lowering caught a kernel breaking a rule."""


@dataclass
class Traced:
    """A kernel's IR, ready for an emitter, and what its launches must know about it."""

    function: Function
    reads: set[Name]
    writes: set[Name]
    in_memory: bool  # the arguments are too many to push: their block's address is pushed


def trace_kernel(
    kernel: Kernel, signature: object, options: dict[str, object], size: int, target: Target, lowering: Lowering
) -> Traced:
    trace = record(kernel, signature, options, size, target, lowering)
    with trace.active():
        in_memory = use_bindings() if lowering.bound else use_addresses()
        trace.trips = None  # the bound is on the kernel's own loops
        use_whole_words()
        use_pairs()
    return Traced(trace.function, trace.reads, trace.writes, in_memory)


def record(
    kernel: Kernel, signature: object, options: dict[str, object], size: int, target: Target, lowering: Lowering
) -> Trace:
    """Calls the kernel on traced values. The IR then names buffers and arguments, and has no addresses."""
    if size > (most := max(target.max_invocations, target.largest_group)):
        raise KernelError(f"{kernel.__name__}: workgroups of {size}, but this device has {most}")
    trace = Trace(kernel.__name__, size, target, lowering)
    with trace.active():
        arguments = Unpacker()
        trace.group = emit("first_group", trace.index) + cast(pure("group_id", u32), trace.index)
        if lowering.checked:
            trace.stray, trace.trips = Var(False), Var(const(0, i32))
        kernel(*arguments.build(signature), **options)
        if lowering.checked:
            with when(trace.stray.value):
                fault(KernelBugError, f"kernel {kernel.__name__} made an access out of bounds, or not aligned")
            with when(trace.trips.value > MOST_TRIPS):
                fault(KernelBugError, f"kernel {kernel.__name__} looped {{}} times: use passes", trace.trips.value)
    return trace
