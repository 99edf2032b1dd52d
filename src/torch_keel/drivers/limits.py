"""How the runtime treats a device. Tests shrink these to reach the rare paths with small tensors."""

from __future__ import annotations

from dataclasses import dataclass

from torch_keel.drivers.adapter import Adapter
from torch_keel.lang.target import Target
from torch_keel.settings import settings

MiB = 2**20

# By kind of device: workgroups that run at once; seconds for a unit of cost before a kernel is measured, which errs
# far on the slow side; and seconds for a unit in an ordinary kernel.
_SPEEDS = {"discrete": (128, 1e-9, 5e-12), "software": (2, 2e-7, 2e-9)}
_OTHER_SPEEDS = (16, 1e-8, 2e-10)


@dataclass(frozen=True)
class Limits:
    """The sizes and times within which the runtime keeps one device."""

    target: Target
    max_groups: int  # on each axis
    largest_slab: int
    largest_block: int  # a larger storage is paged
    first_rate: float
    ordinary_rate: float
    slice_seconds: float = 0.1  # a twentieth of the shortest common watchdog
    worth_submitting: float = 1e-4  # seconds of work: about what a submission costs from end to end
    staging_bytes: int = 32 * MiB
    argument_bytes: int = 4 * MiB
    batches: int = 32  # submissions in flight; their driver objects are all made at the start
    most_programs: int = 4096
    checked: bool = False
    always_wide: bool = False


def limits_of(adapter: Adapter) -> Limits:
    parallel, first_rate, ordinary_rate = _SPEEDS.get(adapter.kind, _OTHER_SPEEDS)
    largest = adapter.max_allocation // MiB * MiB
    if adapter.kind == "software":
        largest = min(largest, 1024 * MiB)  # they state 2 GiB, but keep sizes in signed 32-bit integers
    invocations = adapter.max_invocations
    if adapter.max_subgroups and adapter.subgroup_size > 1:
        invocations = min(invocations, adapter.max_subgroups * adapter.subgroup_size)
    target = Target(
        features=adapter.features,
        subgroup_size=adapter.subgroup_size,
        shared_memory=adapter.shared_memory,
        max_invocations=invocations,
        largest_group=adapter.max_invocations,
        push_bytes=adapter.push_bytes,
        matrix_shapes=adapter.matrix_shapes,
        matrix_layout=adapter.matrix_layout,
        page_bits=min(29 if adapter.bindings else 26, largest.bit_length() - 3),  # each page may take a binding
        parallel=adapter.cores or parallel,
        registers=adapter.registers,
        emulated=adapter.kind == "software",
        mesa_bugs="mesa_bugs" in adapter.traits,
        translated="translated" in adapter.traits,
        bindings=adapter.bindings,
    )
    return Limits(
        target,
        max_groups=adapter.max_groups,
        largest_slab=largest,
        largest_block=largest,
        first_rate=first_rate,
        ordinary_rate=ordinary_rate,
        slice_seconds=Limits.slice_seconds / (1 + target.emulated),  # its speed swings with the machine's load
        worth_submitting=0.05 if target.emulated else Limits.worth_submitting,  # it competes with the host for cores
        staging_bytes=min((64 if adapter.kind == "discrete" else 32) * MiB, largest // 2),
        argument_bytes=min(4 * MiB, largest // 2),
        checked=settings.checked,
    )
