"""Plans and makes the launches of a general kernel, for one combination of options and of its arguments' types."""

from __future__ import annotations

import math
import zlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torch_keel import lang as k
from torch_keel.bridge import overlap, tensors
from torch_keel.bridge.building import Request, build
from torch_keel.bridge.dtypes import element_of
from torch_keel.bridge.planning import operation
from torch_keel.custom import library, tracing
from torch_keel.custom.tracing import Body, Examination
from torch_keel.kernels.general.coordinates import ceil_div
from torch_keel.language._tensors import TooLargeError
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View
from torch_keel.runtime import devices
from torch_keel.warn import warn

_bump_versions = torch._C._increment_version


class Launcher:
    """`bodies` are the variants to choose among. `kinds` has Tensor, a type of number or NoneType for each argument."""

    def __init__(self, bodies: Sequence[Body], kinds: Sequence[type]) -> None:
        self._bodies, self._kinds, self._name = bodies, kinds, tracing.name_of(bodies[0].function)
        self._tensors = [place for place, kind in enumerate(kinds) if issubclass(kind, Tensor)]
        if not self._tensors:
            raise TypeError(f"{self._name}: a kernel needs a tensor to write its result to")
        self._late = [place + 1 for place, kind in enumerate(kinds) if kind in (float, bool, complex)]
        # With the suffix, no ATen op of the same name is taken for its fallback.
        self._op = operation(self._plan, f"{self._name}.own", self._late, torch._C._get_deterministic_algorithms)
        self._examinations: dict[object, list[Examination]] = {}
        self._is_plain = all(kinds[place] in tensors.PLAIN for place in self._tensors)

    def launch(self, args: Sequence[Any], grid: Sequence[int]) -> None:
        # The first examination is made outside the planner, so that a debugger and Ctrl-C work in the author's code.
        places = self._tensors
        if self._is_plain and self._examinations and library.ordinary_storages(args, places) == len(places):
            _bump_versions(self._op(grid, *args))
        else:
            self._launch_with_care(list(args), grid)

    def _launch_with_care(self, args: list[Any], grid: Sequence[int]) -> None:
        written = self._written(args, grid)
        if any(args[place].is_floating_point() or args[place].is_complex() for place in written):
            library.refuse_gradients(
                self._name, args, "Launch it inside a torch.autograd.Function or a torch.library op that has a backward"
            )
        lazy = {place: args[place] for place in self._tensors if library.is_lazy(args[place])}
        for place, x in lazy.items():
            args[place] = x.clone()
        if self._is_plain and not library.is_watched():
            self.run(args, grid)
        else:
            library.launch(self, args, written, grid)
        for place in lazy.keys() & written:
            lazy[place].copy_(args[place])

    def run(self, args: list[Any], grid: Sequence[int]) -> None:
        """For real tensors, which may overlap. An invocation never reads what another argument's stores change."""
        written, given = self._written(args, grid), list(args)
        for place in written:
            for other in self._tensors:
                if other not in written and overlap.meet(args[place], args[other]):
                    given[other] = args[other].clone()
                elif other > place and other in written and overlap.is_visible(args[place], args[other]):
                    raise RuntimeError(f"{self._name}: it writes arguments {place} and {other}, which share memory")
        _bump_versions(self._op(grid, *given))

    def planned(self, args: Sequence[Any], grid: Sequence[int]) -> Plan:
        self._written(args, grid)
        device = devices.get(args[self._tensors[0]].device.index)
        return build(Request(self._plan, self._name, self._late, device, (grid, *args), {})).plan

    def _written(self, args: Sequence[Any], grid: Sequence[int]) -> tuple[int, ...]:
        given = [args[place] for place in self._tensors]
        target = devices.get(library.device_index(self._name, given)).limits.target
        return self._examined(target, [(element_of(x.dtype), x.ndim) for x in given], len(grid))[0].written

    def _examined(self, target: k.Target, types: Sequence[tuple[k.Element, int]], axes: int) -> list[Examination]:
        """The variants that the device can run, given each tensor's element and rank."""
        if (key := (target, axes, *types)) not in self._examinations:
            views = (View(0, element, (2,) * ndim, (2,) * ndim) for element, ndim in types)
            args = [next(views) if issubclass(kind, Tensor) else _example(kind) for kind in self._kinds]
            found, refusals = [], []
            for body in self._bodies:
                try:
                    if (body.group_size or 0) > target.max_invocations:
                        raise TooLargeError(
                            f"{self._name}: this device has workgroups of up to {target.max_invocations}. "
                            f"Every device has 128: write `group_size=({body.group_size}, 128)`"
                        )
                    found.append(tracing.examine(body, args, axes, target))
                except TooLargeError as error:
                    refusals.append(error)
            if not found:
                raise refusals[0]
            if len({each.written for each in found}) > 1:
                raise k.KernelError(f"{self._name}: every choice that is tuned must write the same arguments")
            self._examinations[key] = found
        return self._examinations[key]

    def _plan(self, plan: Plan, grid: Sequence[int], *args: Any) -> tuple[View, ...]:
        """Gives the tensors that it writes."""
        if not grid or not all(isinstance(size, int) and size >= 0 for size in grid):
            raise ValueError(f"{self._name}: the grid must be one or more integers from 0 up, not {tuple(grid)}")
        if not all(-(2**63) <= x < 2**63 for x in (*args, math.prod(grid)) if isinstance(x, int)):
            raise OverflowError(f"{self._name}: an integer argument, or the grid's size, does not fit in 64 bits")
        types = [(args[place].element, args[place].ndim) for place in self._tensors]
        variants, sizes = self._examined(plan.target, types, len(grid)), tracing.sizes_among(args)
        written, count = tuple(args[place] for place in variants[0].written), math.prod(grid)
        if any(map(overlap.may_repeat, written)):
            raise RuntimeError(f"{self._name}: it writes a tensor whose elements share memory. Clone that first")
        if not count:
            return written
        if any(each.adds_floats for each in variants) and not plan.is_symbolic:
            self._alert_not_deterministic()
        choices = {(each.body.group_size, *(value for *_, value in each.body.options)): each for each in variants}
        try:
            costs = {
                choice: k.through(each.estimate.cost, *sizes, *grid, choice[0] or 1) for choice, each in choices.items()
            }
        except RuntimeError as error:
            raise RuntimeError(f"{self._name}: {error}") from None

        def add(to: Plan, choice: tuple[Any, ...]) -> None:
            variant = choices[choice]
            # A trial's tensors hold any bits, so what it takes for indices must be checked.
            checked = variant.body.checked or to is not plan
            body = replace(variant.body, checked=checked, fitting=variant.fitting(args, grid))
            size = body.group_size or to.target.group_size()
            groups = count if body.group_size else ceil_div(count, size)
            passed = tracing.arguments(args, grid, count, variant)
            to.launch(tracing.launched, groups, size, *passed, cost=costs[choice], varies=variant.varies, body=body)

        if len(choices) == 1:
            add(plan, *choices)
        else:
            code = self._bodies[0].function.__code__
            identity = (self._bodies[0].function.__module__, self._name, zlib.crc32(code.co_code), types, [*choices])
            plan.choose(identity, [*grid, *sizes], list(choices), add)
        return written

    def _alert_not_deterministic(self) -> None:
        message = f"{self._name} adds floats with atomics, in no fixed order, but deterministic algorithms are on"
        if torch.is_deterministic_algorithms_warn_only_enabled():
            warn(message)
        elif torch.are_deterministic_algorithms_enabled():
            raise RuntimeError(message)


def _example(kind: type) -> object:
    return None if kind is type(None) else 2 if kind is int else k.Late(0, kind)
