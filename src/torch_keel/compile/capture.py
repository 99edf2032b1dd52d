"""The work that some ops asked of a device, as jobs on numbered buffers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from torch_keel import lang as k
from torch_keel.bridge import tensors
from torch_keel.bridge.keys import misalignment
from torch_keel.compile.jobs import Job, jobs_of, mapped, shifted
from torch_keel.plans.view import View
from torch_keel.runtime.calls import Run
from torch_keel.runtime.device import Device
from torch_keel.runtime.storage.storage import Storage


class Capture:
    """The first buffers are the inputs, whose memory a run is given. The others start at their storage's start."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.inputs: list[Any] = []  # what stands for each
        self.blank: set[int] = set()  # the inputs whose earlier contents do not matter
        self.jobs: list[Job] = []
        self.sizes: list[int] = []  # of the buffers, in bytes
        self.origins: list[int] = []  # where each starts in its storage
        self.late: list[int | None] = []  # for each late number, the input that holds it; None for a random key
        self.slots: dict[Storage, int] = {}

    def add_buffer(self, nbytes: int, origin: int = 0) -> int:
        self.sizes.append(nbytes)
        self.origins.append(origin)
        return len(self.sizes) - 1

    def add_storage(self, storage: Storage) -> int:
        if storage not in self.slots:
            self.slots[storage] = self.add_buffer(storage.nbytes)
        return self.slots[storage]

    def locate(self, x: Tensor) -> tuple[int, int]:
        """A tensor's buffer, and the byte offset of its first element there."""
        storage, offset = tensors.locate(x)
        slot = self.slots[storage]
        return slot, offset - self.origins[slot]

    def add_run(self, run: Run, ops: list[str], sources: Mapping[int, int]) -> None:
        """`sources` gives a late number for some places among the run's numbers. The others become constants."""
        plan, numbers = run.routine.plan, run.numbers
        assert plan
        slots = [self.slots[each] if each.nbytes else self.add_buffer(0) for each in run.storages[: plan.operands]]
        for made, nbytes in zip(run.storages[plan.operands :], plan.allocations):
            slots.append(self.add_storage(made) if made else self.add_buffer(nbytes))
        offsets = [*run.offsets, *[0] * len(plan.allocations)]
        places = [(slot, at - self.origins[slot], misalignment(self.origins[slot])) for slot, at in zip(slots, offsets)]

        def on_view(view: View) -> View:
            return shifted(view, *places[view.slot])

        def on_late(number: k.Late) -> Any:
            if number.source in sources:
                return k.Late(sources[number.source], number.kind, number.change)
            return number.change(numbers[number.source]) if number.change else numbers[number.source]

        self.jobs += jobs_of(plan, ops, lambda tree: mapped(tree, on_view, on_late))
