"""Runs a graph's nodes as eager ops on stand-ins, tensors with no memory, and notes the launches that they ask for.

So whatever works in eager mode is captured with its checks, layouts and kernels, unless it needs a tensor's data.
"""

from __future__ import annotations

import random
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.fx import Node
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from torch_keel.bridge import capturing, tensors
from torch_keel.compile import launches
from torch_keel.compile.capture import Capture
from torch_keel.ops.elementwise.definitions import DEFINITIONS
from torch_keel.ops.elementwise.operands import is_numeric
from torch_keel.runtime import shelter
from torch_keel.runtime.calls import Call, Place, Resize, Run
from torch_keel.runtime.device import Device
from torch_keel.runtime.storage.storage import Storage

_NUMBERS = (int, float, complex)
_PLAIN = (*_NUMBERS, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format)


class NotCapturedError(Exception):
    """The node `args[0]` must run eagerly, for the reason `args[1]`."""


class NodeCapture(Capture):
    """Each input's buffer starts at its first element."""

    def __init__(self, device: Device, inputs: Sequence[Any]) -> None:
        super().__init__(device)
        self._keys: dict[int, int] = {}  # drawn, but not yet seen in a run: their places among the late numbers
        self._hosted: dict[int, int] = {}  # likewise for CPU tensors, by their place in the current op's numbers
        self._ops: list[str] = []
        self._random = random.Random(0)
        with _disable_current_modes():
            self.inputs = [self._stand_in(each) for each in inputs]
        self._input_slots = {id(each): slot for slot, each in enumerate(self.inputs)}

    def _is_plain(self, x: Tensor) -> bool:
        is_lazy = x.is_conj() or x.is_neg() or x._is_zerotensor()
        return x.device == tensors.torch_device(self.device.index) and not is_lazy

    def _stand_in(self, x: Any) -> Any:
        if not (isinstance(x, Tensor) and self._is_plain(x)):
            self.add_buffer(0)
            return x
        real, origin = tensors.locate(x)
        storage = Storage(self.device.index, real.nbytes)
        slot = self.add_buffer(tensors.span(x.shape, x.stride()) * x.itemsize, origin)
        if x.numel():
            self.slots[storage] = slot
        return tensors.wrap(storage, x.shape, x.stride(), x.dtype, origin // x.itemsize)

    def _is_stand_in(self, x: Tensor) -> bool:
        return self._is_plain(x) and (not x.numel() or tensors.locate(x)[0] in self.slots)

    def call(self, node: Node, args: Any, kwargs: Any) -> Any:
        self._ops = [launches.kernel_name(node) or getattr(node.target, "_opname", "copy").strip("_")]
        try:
            self._admit(node, args, kwargs)
            result = shelter.call(nullcontext(), self._run, node, args, kwargs)  # or other code's ops would be captured
            if self._keys or self._hosted:
                raise RuntimeError("the host works with a number that changes from call to call")
            if not all(self._is_stand_in(x) for x in tree_leaves(result) if isinstance(x, Tensor)):
                raise RuntimeError("its result is not plain memory on this device")
        except Exception as error:  # if the op itself is at fault, it raises again when it is run eagerly
            raise NotCapturedError(node, str(error)) from None
        return result

    def _run(self, node: Node, args: Any, kwargs: Any) -> Any:
        capturing.begin(self)
        try:
            with _disable_current_modes():
                return node.target(*args, **kwargs)  # type: ignore[operator]
        finally:
            capturing.end()

    def _admit(self, node: Node, args: Any, kwargs: Any) -> None:
        """Takes stand-ins and constants. An elementwise op may also have 0-dim CPU tensors, as late numbers."""
        if isinstance(node.target, OpOverload) and node.target in DEFINITIONS:
            numeric = [x for x, parameter in zip(args, node.target._schema.arguments) if is_numeric(parameter)]
            numbers = [x for x in numeric if isinstance(x, _NUMBERS) or (isinstance(x, Tensor) and x.is_cpu)]
            for place, x in enumerate(numbers):
                if isinstance(x, Tensor) and not x.dim():
                    self._hosted[place] = self._late_number(self._input_slots[id(x)])
        leaves = tree_leaves((args, kwargs))
        others = [x for x in leaves if not (self._is_stand_in(x) if isinstance(x, Tensor) else isinstance(x, _PLAIN))]
        if len(others) > len(self._hosted):
            raise RuntimeError("an argument is not plain memory on this device")

    def _late_number(self, source: int | None) -> int:
        if source is None or source not in self.late:
            self.late.append(source)
            return len(self.late) - 1
        return self.late.index(source)

    # As an observer

    def draw_key(self, generator: torch.Generator | None) -> int:
        if generator is not None:
            raise RuntimeError("it draws from another generator")
        key = self._random.getrandbits(63)
        self._keys[key] = self._late_number(None)
        return key

    def stage(self, target: Tensor, source: Tensor) -> NoReturn:
        raise RuntimeError("it needs the host")

    def take(self, call: Call) -> bool:
        if isinstance(call, Run):
            sources = {i: self._keys.pop(x) for i, x in enumerate(call.numbers) if type(x) is int and x in self._keys}
            sources, self._hosted = sources | self._hosted, {}
            self.add_run(call, self._ops, sources)
        elif isinstance(call, Place):
            self.add_storage(call.storage)
        elif isinstance(call, Resize) and not call.storage.nbytes and call.storage in self.slots:  # as `out=` does
            call.storage.nbytes = self.sizes[self.slots[call.storage]] = call.nbytes
        else:
            raise RuntimeError("it needs the host")
        return True
