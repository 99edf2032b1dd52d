"""What a kernel may count on, and the ways in which one source is lowered."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import NamedTuple

from torch_keel.lang.types import Element, float32

# The most loop iterations of one invocation, all its loops together. It bounds a workgroup's time, and is half
# the count at which Mesa 22's software driver silently ends loops. The checked lowering enforces it.
MOST_TRIPS = 32_000
# What one kernel loop may take on, leaving room for the loops around it. Longer work becomes several passes.
PASS_STEPS = 8192


class UnsupportedError(NotImplementedError):
    """This device, or this kernel, cannot do the work. The op may still run on the CPU."""


class KernelError(TypeError):
    """A mistake in a kernel's source."""


class MatrixLayout(NamedTuple):
    """Which elements of a cooperative matrix each lane has. It is the same for sums and for left operands.

    A subgroup covers a patch: `across` neighbouring lanes lie along a row, each with `run` neighbouring elements.
    A lane's elements are its run in each patch of the matrix, first across and then down.
    """

    across: int
    run: int

    def places(self, rows: int, columns: int, lanes: int) -> list[tuple[int, int]]:
        """The row and the column of each of the first lane's elements."""
        patches = itertools.product(range(0, rows, lanes // self.across), range(0, columns, self.across * self.run))
        return [(top, left + i) for top, left in patches for i in range(self.run)]


@dataclass(frozen=True)
class Target:
    """What planners and kernels may know of a device. The defaults are the least that Vulkan allows."""

    features: frozenset[str] = frozenset()
    subgroup_size: int = 1  # 1 without subgroup operations
    shared_memory: int = 16384
    max_invocations: int = 128  # in a workgroup
    largest_group: int = 128  # the same for a kernel that can do without subgroups
    push_bytes: int = 128
    matrix_shapes: tuple[tuple[int, int, int], ...] = ()
    matrix_layout: MatrixLayout | None = None  # with the feature "matrix_elements"
    page_bits: int = 26
    parallel: int = 128  # about how many workgroups run at once
    registers: int = 128  # that an invocation can have without spilling
    emulated: bool = False  # a slow software driver: compiling is slow and barriers are dear, so unroll little
    mesa_bugs: bool = False  # the language must steer round the miscompilations of Mesa's software driver
    translated: bool = False  # the driver turns a kernel into another language's text, and the emitter must suit that
    bindings: int = 0  # where there are no addresses, how many of the driver's allocations a launch can reach

    def group_size(self, wanted: int = 256) -> int:
        """A power of two, up to `wanted`, that the device takes as a workgroup's size."""
        return min(wanted, 1 << (self.max_invocations.bit_length() - 1))

    def has_atomic(self, op: str, element: Element) -> bool:
        """Whether a buffer of the element takes an atomic "add", "min" or "max"."""
        if element.type.is_integer:
            return element.size == 4 or (element.size == 8 and "int64_atomics" in self.features)
        return op == "add" and element is float32 and "float_atomics" in self.features


class Lowering(NamedTuple):
    """Which variant of a kernel is built. The runtime chooses, and `addressing` says what each does."""

    wide: bool = False  # 64-bit indices
    paged: bool = False  # addresses go through a page table
    checked: bool = False  # every access is tested against its extent
    indirect: bool = False  # addresses and scalars are read from memory, so that a recorded launch can take new ones
    bound: bool = False  # the driver turns addresses into bindings

    @property
    def has_extents(self) -> bool:
        return self.checked or self.bound
