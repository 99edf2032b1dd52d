"""Kernels, traced and turned into a driver's code."""

from __future__ import annotations

import contextlib
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import NamedTuple

from torch_keel.drivers.limits import Limits
from torch_keel.lang.ir import Function
from torch_keel.lang.kernel import Kernel, Traced, trace_kernel
from torch_keel.lang.target import Lowering, Target
from torch_keel.plans import stalls

observers: list[Callable[[Program], None]] = []  # told of each new program, so that tools can check them all


class Variant(NamedTuple):
    """A kernel, with all that is known of its launch while it is traced."""

    kernel: Kernel
    signature: Hashable
    options: Mapping[str, Hashable]
    group_size: int


class Program:
    """One variant's code under one lowering, and what the host must know to launch it."""

    def __init__(self, traced: Traced, code: bytes) -> None:
        function = traced.function
        self.name, self.code, self.uses_subgroups = function.name, code, function.uses_subgroups
        self.reads, self.writes, self.in_memory = traced.reads, traced.writes, traced.in_memory
        self.faults = function.faults


class Compiled(NamedTuple):
    """A variant's program, and what gives its program for paged operands. All launches of the variant share this."""

    program: Program
    paged: Callable[[], Program]


Store = Callable[[Hashable, Callable[[], Program]], Program]  # takes a key, and what traces its program if need be


class Programs:
    """One device's programs. Variants that come to the same code share one."""

    def __init__(
        self, limits: Limits, emit: Callable[[Function, Target], bytes], store: Store = lambda key, trace: trace()
    ) -> None:
        self._limits, self._emit, self._store = limits, emit, store
        self.seconds = 0.0  # spent tracing
        self._by_variant: OrderedDict[Hashable, Compiled] = OrderedDict()
        self._by_code: OrderedDict[object, Program] = OrderedDict()

    def get(self, variant: Variant, lowering: Lowering, must_exist: bool = False) -> Compiled:
        kernel, signature, options, size = variant
        # By type as well, since 1, 1.0 and True are equal.
        key = (kernel, signature, tuple((name, type(value), value) for name, value in options.items()), size, lowering)
        found = self._by_variant.get(key)
        if found is not None:
            with contextlib.suppress(KeyError):  # another thread has dropped it
                self._by_variant.move_to_end(key)
        elif must_exist:
            raise LookupError(f"{kernel.__name__} has not been traced with these options")
        else:
            started, new = time.perf_counter(), self._store(key, partial(self._trace, variant, lowering))
            same = (new.code, tuple(new.faults), frozenset(new.reads), frozenset(new.writes))
            program = self._by_code.setdefault(same, new)
            found = self._by_variant[key] = Compiled(program, partial(self._paged, variant, lowering))
            for cache in (self._by_variant, self._by_code):
                if len(cache) > self._limits.most_programs:
                    cache.popitem(last=False)
            self.seconds += (seconds := time.perf_counter() - started)
            stalls.note(seconds)
            if program is new:
                for observer in observers:
                    observer(program)
        return found

    def _paged(self, variant: Variant, lowering: Lowering) -> Program:
        return self.get(variant, lowering._replace(paged=True)).program

    def _trace(self, variant: Variant, lowering: Lowering) -> Program:
        kernel, signature, options, size = variant
        traced = trace_kernel(kernel, signature, dict(options), size, self._limits.target, lowering)
        program = Program(traced, self._emit(traced.function, self._limits.target))
        traced.function.body.dismantle()
        return program
