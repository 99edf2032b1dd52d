"""Runs a graph: stretches of it as segments, one for each set of layouts, and what cannot be captured eagerly."""

from __future__ import annotations

import functools
import itertools
import logging
import operator
import threading
from collections import OrderedDict
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg
from torch.utils._python_dispatch import _disable_current_modes

from torch_keel.bridge import capturing, generators, keys, tensors
from torch_keel.compile import idioms, launches, passes
from torch_keel.compile.segment import Segment
from torch_keel.compile.stand_ins import NodeCapture, NotCapturedError
from torch_keel.compile.unplanned import Sizes, written_out
from torch_keel.runtime import devices
from torch_keel.runtime.storage import leases
from torch_keel.settings import settings

log = logging.getLogger("torch_keel.compile")
_MOST_SEGMENTS = 32  # for one stretch
_MOST_SIGHTINGS = 1024
_PLANNED_AT_ONCE = 8  # segments. After them, layouts run eagerly until they come again: planning costs many runs
_planning = threading.RLock()

Values = dict[Node, Any]


def _run_segment(segment: Segment, index: int, storages: list[Any], offsets: list[int], inputs: list[Any]) -> list[Any]:
    with _disable_current_modes() if torch._C._len_torch_dispatch_stack() else nullcontext():
        drawn = generators.draw_keys(segment.keys, generators.default_generator(index)) if segment.keys else ()
        return segment.run(inputs, storages, offsets, drawn)


def _is_on_keel(value: Any) -> bool:
    return isinstance(value, Tensor) and tensors.is_ours(value)


def _on_host(x: Tensor) -> Tensor:
    with _disable_current_modes():  # this runs while PyTorch is tracing
        return x.detach().cpu()


def _described(value: Any) -> Any:
    """All that a plan may depend on, of anything but a tensor in a Keel storage."""
    if isinstance(value, Tensor):
        return value.shape, value.dtype, value.device
    if isinstance(value, list | tuple):
        return tuple(map(_described, value))
    return repr(value) if isinstance(value, int | float | complex) else type(value)


class _Stretch:
    """Consecutive calls, which can all be captured on one device."""

    def __init__(self, nodes: list[Node], device: torch.device, last_use: dict[Node, int], end: int) -> None:
        self.nodes, self.index, self.end = nodes, device.index or 0, end
        inside = set(nodes)
        self.inputs = list({each: None for node in nodes for each in node.all_input_nodes if each not in inside})
        self.outputs = [node for node in nodes if last_use[node] >= end]
        self.spent = [node for node in self.inputs if last_use[node] < end]
        self.by_address = any(node.target in passes.BY_ADDRESS or "storage" in str(node.target) for node in nodes)
        self.segments: OrderedDict[Any, Segment] = OrderedDict()
        self.sightings: set[int] = set()
        self.sizes = Sizes(self.inputs)
        self._recent: tuple[int, Any, str] = (-1, None, "")

    @functools.cached_property
    def run_eagerly(self) -> Callable[[list[Any]], list[Any]]:
        return written_out(self.nodes, self.inputs, self.outputs)

    def scan(self, inputs: list[Any]) -> tuple[Any, list[Any], list[int]]:
        """The key of the inputs' segment, and each one's storage and byte offset."""
        pointers = [x.data_ptr() if isinstance(x, Tensor) else 0 for x in inputs]
        storages, offsets = leases.locate_all(pointers)
        ours = list(itertools.compress(inputs, storages))
        misaligned = bytes(map(keys.misalignment, offsets)) if any(offsets) else bytes(len(offsets))
        key = [self._layouts(ours), misaligned, devices.get(self.index)]
        key += (settings.fusion, settings.recover, torch._C._get_deterministic_algorithms())
        if len(ours) < len(inputs):
            key += [(i, _described(x)) for i, x in enumerate(inputs) if not storages[i]]
        if self.by_address:
            key += (*offsets, *(storage and storage.nbytes for storage in storages))
        return tuple(key), storages, offsets

    def _layouts(self, ours: list[Tensor]) -> str:
        count, guards, text = self._recent
        if count != len(ours) or not guards.check(*ours):
            text = repr([(keys.layout_key(x), x.is_conj(), x.is_neg()) for x in ours])
            self._recent = len(ours), keys.layout_guards(ours), text
        return text


class Graph:
    """The forward or the backward pass of one compiled function."""

    def __init__(self, module: GraphModule, backward: bool) -> None:
        graph = torch.fx.Graph()
        graph.output(graph.graph_copy(module.graph, {}))
        if settings.fusion:
            idioms.shorten(graph)
        passes.tolerate_layouts(graph)
        launches.write_in_place(graph)
        passes.repeat_random_numbers(graph)
        if settings.fusion:
            passes.unroll_lists(graph)
        self._nodes = passes.ordered(graph)
        self._inputs = [node for node in graph.nodes if node.op == "placeholder"]
        self._constants = {n: operator.attrgetter(n.target)(module) for n in graph.nodes if n.op == "get_attr"}
        # The program has no name for these, so it could not load them again after a loss of the device.
        self._host_copies = [(x, _on_host(x)) for x in self._constants.values() if _is_on_keel(x)]
        output = graph.output_node()
        self._outputs: Any = output.args[0]
        # The caller keeps these alive. Saved activations, by contrast, die with their last use here.
        self._held = {n for n in self._inputs if not backward or n.name.startswith(("primals", "tangents"))}
        self._held.update(self._constants)

        self._last_use: dict[Node, int] = {}
        for position, node in enumerate((*self._nodes, output)):
            self._last_use.update(dict.fromkeys((node, *node.all_input_nodes), position))
        self._eager = {node for node in self._nodes if not self._may_capture(node)}
        self._stretches: dict[int, _Stretch | None] = {}

    @staticmethod
    def _may_capture(node: Node) -> bool:
        if node.target is operator.getitem:
            return True
        found = passes.devices_of(node)
        has_effect = node.target is torch.ops.aten._print.default
        return passes.is_known(node) and not has_effect and (not found or (len(found) == 1 and passes.on_keel(node)))

    def _stretch_at(self, start: int) -> _Stretch | None:
        nodes: list[Node] = []
        device, inside = None, set()
        for node in self._nodes[start:]:
            if node in self._eager or (node.target is operator.getitem and node.args[0] not in inside):
                break
            mine = next((each for each in passes.devices_of(node) if each.type != "cpu"), device)
            if mine is None or mine != (device or mine):
                break
            device = mine
            nodes.append(node)
            inside.add(node)
        return _Stretch(nodes, device, self._last_use, start + len(nodes)) if device else None

    def run(self, inputs: list[Any]) -> Any:
        for constant, copy in self._host_copies:
            if tensors.locate(constant)[0].spoiled:
                constant.data.copy_(copy)
        values = dict(zip(self._inputs, inputs)) | self._constants
        inputs.clear()
        position, stretches = 0, self._stretches
        while position < len(self._nodes):
            if position not in stretches:
                stretches[position] = self._stretch_at(position)
            stretch = stretches[position]
            try:
                self._run_stretch(stretch, values) if stretch else self._run_node(position, values)
                position = stretch.end if stretch else position + 1
            except NotCapturedError as error:
                node, reason = error.args
                log.info("%s runs eagerly: %s", node.target, reason)
                self._eager.add(node)
                stretches[position] = self._stretch_at(position)
        return [values[each] if type(each) is Node else each for each in self._outputs]

    def _run_node(self, position: int, values: Values) -> None:
        node, find = self._nodes[position], values.__getitem__
        values[node] = node.target(*map_arg(node.args, find), **map_arg(node.kwargs, find))  # type: ignore[operator]
        for each in (node, *node._input_nodes):
            if self._last_use[each] == position:
                del values[each]

    def _run_stretch(self, stretch: _Stretch, values: Values) -> None:
        inputs = [values[node] for node in stretch.inputs]
        run = self._planned(stretch, inputs) or stretch.run_eagerly
        for node in stretch.spent:
            del values[node]
        values.update(zip(stretch.outputs, run(inputs)))

    def _planned(self, stretch: _Stretch, inputs: list[Any]) -> Callable[[list[Any]], list[Any]] | None:
        if capturing.under_way and capturing.observer():  # the outer graph will fuse and replay these ops
            return None
        if not stretch.sizes.are_regular(inputs):
            return None
        key, storages, offsets = stretch.scan(inputs)
        segment = stretch.segments.get(key) or self._plan(stretch, key, inputs)
        if segment is None or segment.is_entangled(storages, offsets, stretch.by_address):
            return None
        return functools.partial(_run_segment, segment, stretch.index, storages, offsets)

    def _plan(self, stretch: _Stretch, key: Any, inputs: list[Any]) -> Segment | None:
        with _planning:
            if len(stretch.segments) >= _PLANNED_AT_ONCE and hash(key) not in stretch.sightings:
                if len(stretch.sightings) >= _MOST_SIGHTINGS:
                    stretch.sightings.clear()
                stretch.sightings.add(hash(key))
                return None
            capture = NodeCapture(devices.get(stretch.index), inputs)
            values = dict(zip(stretch.inputs, capture.inputs))
            for node in stretch.nodes:
                args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
                values[node] = capture.call(node, args, kwargs)
            spent = set(stretch.spent) - self._held
            mortal = {slot for slot, node in enumerate(stretch.inputs) if node in spent}
            segment = stretch.segments[key] = Segment(capture, [values[node] for node in stretch.outputs], mortal)
            if len(stretch.segments) > _MOST_SEGMENTS:
                # It must be seen twice again, so that a cycle of many layouts is not planned at every call.
                stretch.sightings.discard(hash(stretch.segments.popitem(last=False)[0]))
            return segment
