"""Turns a planner, a function of views, into an op: a call looks its plan up, and builds it the first time."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import repeat
from operator import attrgetter, ne
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import Parameter

from torch_keel import lang as k
from torch_keel.bridge import overlap, registry, tensors
from torch_keel.bridge.dtypes import DTYPES, element_of
from torch_keel.bridge.maker import maker
from torch_keel.bridge.tensors import OFFSET_BITS, OFFSET_MASK, wrap
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View
from torch_keel.runtime import devices
from torch_keel.runtime.device import Device
from torch_keel.runtime.storage import Storage, by_number

Planner = TypeVar("Planner", bound=Callable[..., Any])

_MOST_WEIGHT = 100_000  # operands and steps in all cached plans; past it, start afresh
_LONG_LIST = 32
_NUMBERS = (float, int, bool, complex)
_plans: dict[tuple[Any, ...], tuple[Device, Plan, Any]] = {}
_weight = 0
_default_dtype = torch.get_default_dtype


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
    code = getattr(planner, "__code__", None)
    parameters = code.co_varnames[1 : code.co_argcount] if code else ()
    is_late = {*late, *(i for i, parameter in enumerate(parameters) if parameter in late)}
    label = name.partition(".")[0]
    in_place = label.endswith("_")

    def call(*args: Any, **kwargs: Any) -> Any:
        key: list[Any] = [call, _default_dtype(), state and state()]
        storages: list[Storage] = []
        offsets: list[int] = []
        numbers: list[Any] = []
        place = 0
        for arg in args:
            # The common cases of `_scan`, in line: this loop is on every op's path.
            kind = type(arg)
            if (kind is Tensor or kind is Parameter) and (
                storage := by_number.get((pointer := arg.data_ptr()) >> OFFSET_BITS)
            ):
                storages.append(storage)
                offsets.append(pointer & OFFSET_MASK)
                key += (arg.shape, arg.stride(), arg.dtype, pointer & 15, storage.device)
            elif kind is float and place in is_late:
                numbers.append(arg)
                key.append(float)
            elif arg is None or kind is torch.dtype:
                key.append(arg)
            elif (kind is bool or kind is int) and place not in is_late:
                key += (kind, arg)
            elif kind is list and arg and type(arg[0]) is int and place not in is_late:
                key.append(tuple(arg))
            else:
                _scan(arg, place in is_late, key, storages, offsets, numbers)
            place += 1
        for word, arg in kwargs.items():
            key.append(word)
            _scan(arg, word in is_late, key, storages, offsets, numbers)
        if not storages:
            key.append(tensors.index_of(kwargs.get("device")))
        elif in_place and storages.count(storages[0]) > 1 and isinstance(args[0], Tensor):
            if apart := overlap.untangled(args, in_step):
                return call(*apart, **kwargs)

        entry = _plans.get(frozen := tuple(key))
        if entry is None:
            try:
                entry = _build(planner, label, is_late, args, kwargs, storages)
            except k.UnsupportedError as error:
                if (op := registry.find(name)) is None:
                    raise
                return registry.fallback(op, args, kwargs, str(error))
            _remember(frozen, entry)
        device, plan, results = entry
        device.run(plan, storages, offsets, numbers)
        if type(results) is _New:
            return results.make(storages[results.slot])
        return _results(results, storages, args, kwargs)

    call.planner, call.late, call.state = planner, is_late, state  # type: ignore[attr-defined]
    return call


def _scan(
    arg: Any, late: bool, key: list[Any], storages: list[Storage], offsets: list[int], numbers: list[Any]
) -> None:
    kind = type(arg)
    if kind in _NUMBERS:
        if late:
            numbers.append(arg)
            key.append(kind)
        else:
            key += (kind, arg if arg and arg == arg else repr(arg))  # NaN equals nothing, and -0.0 equals 0.0
    elif kind is list or kind is tuple or kind is torch.Size:
        if arg and not late and type(arg[0]) is int:
            key.append(tuple(arg))
            return
        key.append(len(arg))
        if len(arg) >= _LONG_LIST and _scan_tensors(arg, key, storages, offsets):
            return
        for each in arg:
            if isinstance(each, Tensor) and (storage := by_number.get((pointer := each.data_ptr()) >> OFFSET_BITS)):
                storages.append(storage)
                offsets.append(pointer & OFFSET_MASK)
                key += (each.shape, each.stride(), each.dtype, pointer & 15, storage.device)
            else:
                _scan(each, late, key, storages, offsets, numbers)
    elif not isinstance(arg, Tensor):
        key.append(arg)
    elif (pointer := arg.data_ptr()) >> OFFSET_BITS in by_number or tensors.is_ours(arg):
        storage, offset = tensors.locate(arg)
        storages.append(storage)
        offsets.append(offset)
        key += (arg.shape, arg.stride(), arg.dtype, pointer & 15, storage.device)
    else:
        key += (arg.device, arg.dim(), arg.dtype)
        if late and arg.is_cpu and not arg.dim():
            numbers.append(arg.item())


def _scan_tensors(arg: Sequence[Any], key: list[Any], storages: list[Storage], offsets: list[int]) -> bool:
    """A list of Keel's tensors, a property at a time so that the loops run in C. False for any other list."""
    if not isinstance(arg[0], Tensor) or not all(issubclass(kind, Tensor) for kind in set(map(type, arg))):
        return False
    pointers = list(map(Tensor.data_ptr, arg))
    try:
        found = [by_number[pointer >> OFFSET_BITS] for pointer in pointers]
    except KeyError:
        return False
    storages += found
    offsets += [pointer & OFFSET_MASK for pointer in pointers]
    key += (bytes([pointer & 15 for pointer in pointers]), tuple([storage.device for storage in found]))
    for read in (attrgetter("shape"), Tensor.stride, attrgetter("dtype")):
        first = read(arg[0])
        key.append(tuple(map(read, arg)) if any(map(ne, map(read, arg), repeat(first))) else first)
    return True


class _New:
    def __init__(self, view: View, plan: Plan, index: int) -> None:
        self.slot, dtype = view.slot, DTYPES[view.element]
        self.make: Callable[[Storage], Tensor]
        if view.span == plan.allocations[view.slot - plan.operands]:
            self.make = maker(view.shape, view.strides, dtype, index)
        else:
            offset = view.offset // view.element.size
            self.make = partial(wrap, shape=view.shape, strides=view.strides, dtype=dtype, offset=offset)


class _Given:
    """A result that is one of the arguments."""

    def __init__(self, path: tuple[Any, ...]) -> None:
        self.path = path


def _build(
    planner: Callable[..., Any], label: str, is_late: Collection[Any], args: Any, kwargs: Any, storages: list[Storage]
) -> tuple[Device, Plan, Any]:
    device = storages[0].device if storages else devices.get(tensors.index_of(kwargs.get("device")))
    plan, here = device.plan(label), tensors.torch_device(device.index)
    paths: dict[int, tuple[Any, ...]] = {}
    numbers = 0

    def symbol(arg: Any, path: tuple[Any, ...]) -> Any:
        nonlocal numbers
        if isinstance(arg, list | tuple):
            return [symbol(each, (*path, i)) for i, each in enumerate(arg)]
        if isinstance(arg, Tensor) and arg.device == here:
            view = plan.operand(element_of(arg.dtype), arg.shape, arg.stride(), arg.data_ptr() & 15)
            paths[id(view)] = path
            return view
        if path[0] in is_late and (type(arg) in _NUMBERS or (isinstance(arg, Tensor) and arg.is_cpu and not arg.dim())):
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
            return type(result)(map(recipe, result))
        if not isinstance(result, View):
            return result
        if id(result) in paths:
            return _Given(paths[id(result)])
        assert result.slot in plan.scratch, f"{label}: a result is an argument itself, or has new memory of its own"
        plan.keep(result)
        return _New(result, plan, device.index)

    given = [symbol(arg, (i,)) for i, arg in enumerate(args)]
    named = {word: symbol(arg, (word,)) for word, arg in kwargs.items()}
    return device, plan, recipe(planner(plan, *given, **named))


def _results(recipe: Any, storages: list[Storage], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    kind = type(recipe)
    if kind is _New:
        return recipe.make(storages[recipe.slot])
    if kind is _Given:
        first, *rest = recipe.path
        found = kwargs[first] if isinstance(first, str) else args[first]
        return found[rest[0]] if rest else found
    if kind is tuple or kind is list:
        results = []
        for each in recipe:
            results.append(
                each.make(storages[each.slot]) if type(each) is _New else _results(each, storages, args, kwargs)
            )
        return kind(results)
    return recipe


def _remember(key: tuple[Any, ...], entry: tuple[Device, Plan, Any]) -> None:
    global _weight
    weight = 8 + entry[1].operands + 2 * len(entry[1].steps)
    if _weight + weight > _MOST_WEIGHT:
        forget_plans()
    _plans[key] = entry
    _weight += weight


def forget_plans() -> None:
    global _weight
    _plans.clear()
    _weight = 0
