"""Turns a planner, a function of views, into an op: a call looks its plan up, and builds it the first time."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from torch_keel import lang as k
from torch_keel.bridge import overlap, registry, tensors
from torch_keel.bridge.calling import Finisher, Given, Key, Reader, write_finisher, write_reader
from torch_keel.bridge.dtypes import element_of
from torch_keel.bridge.keys import NUMBERS, Scan, misalignment
from torch_keel.plans.view import View
from torch_keel.runtime import devices
from torch_keel.runtime.device import Device

Planner = TypeVar("Planner", bound=Callable[..., Any])

_MOST_WEIGHT = 100_000  # operands and steps in all cached plans; past it, start afresh

_operations: list[_Operation] = []
_weight = 0


def planned(
    *names: str, late: Collection[str] = (), state: Callable[[], Any] | None = None, in_step: bool = False
) -> Callable[[Planner], Planner]:
    """Registers `planner(plan, *args, **kwargs)` as ATen ops; see `operation`. The planner stays callable."""

    def decorate(planner: Planner) -> Planner:
        for name in names:
            registry.register(name, operation(planner, name, late, state, in_step))
        return planner

    return decorate


def operation(
    planner: Callable[..., Any],
    name: str,
    late: Collection[str | int] = (),
    state: Callable[[], Any] | None = None,
    in_step: bool = False,
) -> Callable[..., Any]:
    """A function of tensors, from a planner that takes a view for each tensor and returns views for its results.

    A plan is kept for each combination of layouts and other arguments, and of what `state` gives. Arguments named in
    `late` (by the planner's own names, or by position) are the exception: numbers there, and 0-dim CPU tensors,
    arrive as `Late`, so one plan serves every value. PyTorch omits trailing arguments that have their default.
    An op whose name ends in an underscore writes its first argument; see `overlap.untangled` for `in_step`.
    If the planner raises UnsupportedError, an ATen op of that name falls back to the CPU.
    """
    op = _Operation(planner, name, late, state, in_step)
    readers, first_of_its_kind = op.readers, op.first_of_its_kind

    def call(*args: Any, **kwargs: Any) -> Any:
        kinds = (*map(type, args), *kwargs, *map(type, kwargs.values())) if kwargs else (*map(type, args),)
        return (readers.get(kinds) or first_of_its_kind(kinds, args, kwargs))(args, kwargs)

    return call


class _Operation:
    """One op's plans, by their keys, and its readers, by the types of a call's arguments."""

    def __init__(
        self,
        planner: Callable[..., Any],
        name: str,
        late: Collection[str | int],
        state: Callable[[], Any] | None,
        in_step: bool,
    ) -> None:
        code = getattr(planner, "__code__", None)
        parameters = code.co_varnames[1 : code.co_argcount] if code else ()
        self._late = {*late, *(i for i, parameter in enumerate(parameters) if parameter in late)}
        self._planner, self._name, self._label, self._in_step = planner, name, name.partition(".")[0], in_step
        self._in_place = self._label.endswith("_")
        self._context = [torch.get_default_dtype, *filter(None, [state])]
        self.readers: dict[Key, Reader] = {}
        self.finishers: dict[Key, Finisher] = {}
        _operations.append(self)

    def first_of_its_kind(self, kinds: Key, args: Sequence[Any], kwargs: dict[str, Any]) -> Reader:
        given: dict[int | str, Any] = dict([*enumerate(args), *kwargs.items()])
        self.readers[kinds] = write_reader(given, self._late, self._context, self.finishers, self._in_place, self._read)
        return self._read

    def _read(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        scan = Scan()
        scan.key += [each() for each in self._context]
        for place, arg in enumerate(args):
            scan.add(arg, place in self._late)
        for word, arg in kwargs.items():
            scan.key.append(word)
            scan.add(arg, word in self._late)
        storages = scan.storages
        index = storages[0].index if storages else tensors.index_of(kwargs.get("device"))
        if not storages:
            scan.key.append(index)
        elif self._in_place and storages.count(storages[0]) > 1 and isinstance(args[0], Tensor):
            if apart := overlap.untangled(args, self._in_step):
                return self._read(apart, kwargs)
        finish = self.finishers.get(key := tuple(scan.key))
        if finish is None:
            try:
                finish = self.finishers[key] = self._build(devices.get(index), args, kwargs)
            except k.UnsupportedError as error:
                if (op := registry.find(self._name)) is None:
                    raise
                return registry.fallback(op, args, kwargs, str(error))
        return finish(args, kwargs, storages, scan.offsets, scan.numbers)

    def _build(self, device: Device, args: Sequence[Any], kwargs: dict[str, Any]) -> Finisher:
        global _weight
        label, plan, here = self._label, device.plan(self._label), tensors.torch_device(device.index)
        paths: dict[int, Given] = {}
        numbers = 0

        def symbol(arg: Any, path: tuple[Any, ...]) -> Any:
            nonlocal numbers
            if isinstance(arg, list | tuple):
                return [symbol(each, (*path, i)) for i, each in enumerate(arg)]
            if isinstance(arg, Tensor) and arg.device == here:
                view = plan.operand(element_of(arg.dtype), arg.shape, arg.stride(), misalignment(arg.data_ptr()))
                paths[id(view)] = Given(path)
                return view
            is_number = type(arg) in NUMBERS or (isinstance(arg, Tensor) and arg.is_cpu and not arg.dim())
            if is_number and path[0] in self._late:
                numbers += 1
                return k.Late(numbers - 1, getattr(arg, "dtype", type(arg)))
            if isinstance(arg, Tensor):
                raise RuntimeError(
                    f"{label}: Expected all tensors to be on the same device, but found at least two devices, "
                    f"{here} and {arg.device}! Move one of them with .to()."
                )
            return arg

        def recipe(result: Any) -> Any:
            if isinstance(result, list | tuple):
                return (list if isinstance(result, list) else tuple)(map(recipe, result))
            if id(result) in paths:
                return paths[id(result)]
            if isinstance(result, View):
                assert result.slot in plan.scratch, f"{label}: a result is an argument, or has new memory of its own"
                plan.keep(result)
            return result

        given = [symbol(arg, (i,)) for i, arg in enumerate(args)]
        named = {word: symbol(arg, (word,)) for word, arg in kwargs.items()}
        results = recipe(self._planner(plan, *given, **named))
        weight = 8 + plan.operands + 2 * len(plan.steps)
        if _weight + weight > _MOST_WEIGHT:
            forget_plans()
        _weight += weight
        return write_finisher(device, device.routine(plan), results)


def forget_plans() -> None:
    global _weight
    for op in _operations:
        op.finishers.clear()
    _weight = 0
