"""Writes the two functions on a hot op's path. The first reads a call's arguments, and the second makes its results."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from torch_keel.bridge import tensors
from torch_keel.bridge.dtypes import DTYPES
from torch_keel.bridge.keys import LISTS, number_key, tensor_key
from torch_keel.bridge.maker import maker
from torch_keel.plans.codegen import Source
from torch_keel.plans.view import View
from torch_keel.runtime.calls import Run
from torch_keel.runtime.device import Device
from torch_keel.runtime.launch.routine import Routine
from torch_keel.runtime.storage import leases
from torch_keel.runtime.storage.storage import Storage

Key = tuple[object, ...]
Reader = Callable[[Sequence[Any], dict[str, Any]], Any]  # takes a call's arguments, and gives the op's results
# The same, given also the operands' storages and offsets, and the late numbers.
Finisher = Callable[[Sequence[Any], dict[str, Any], Sequence[Storage], Sequence[int], Sequence[Any]], Any]

_CONSTANTS = (type(None), str, torch.dtype, torch.layout, torch.memory_format, torch.device)


def write_reader(
    given: Mapping[int | str, Any],
    late: Collection[int | str],
    context: Sequence[Callable[[], object]],
    finishers: Mapping[Key, Finisher],
    in_place: bool,
    general: Reader,
) -> Reader:
    """For calls whose arguments have the same types as these, by position or name, it does what `general` does.

    It hands over to that for anything unusual, and for a key that has no finisher.
    """
    source = Source()
    args, kwargs = source.name("args"), source.name("kwargs")
    positional = source.unpack(args, sum(type(place) is int for place in given))
    key, storages, offsets, numbers = [source.constant(each)() for each in context], [], [], []
    hand_over = source.constant(general)(args, kwargs)
    with source.block("try"):
        for place, example in given.items():
            arg, kind = positional[place] if isinstance(place, int) else kwargs[place], type(example)
            key += [place] * isinstance(place, str)
            if kind in tensors.PLAIN:
                pointer = source.let(arg.data_ptr())
                storages.append(source.let(source.constant(leases.by_number)[leases.number_of(pointer)]))
                offsets.append(leases.offset_of(pointer))
                key += tensor_key(arg, pointer, storages[-1])
            elif kind is int or kind is bool or (kind is float and place in late):
                key += number_key(arg, kind, place in late)
                numbers += [arg] * (place in late)
            elif kind is float:
                key += (float, source.constant(repr)(arg))
            elif kind in LISTS and place not in late and all(type(each) is int for each in example) and example:
                key += (list, source.constant(tuple)(arg))
            elif kind in _CONSTANTS:
                key.append(arg)
            else:
                return general
        if not storages:
            key.append(source.constant(tensors.index_of)(kwargs.get("device")))
        finish = source.let(source.constant(finishers)[tuple(key)])
    source.add("except KeyError: {} = None", finish)
    shared = " or {1} is {%d}" * (len(storages) - 1) % tuple(range(2, len(storages) + 1)) if in_place else ""
    source.add(f"if {{0}} is None{shared}:", finish, *storages)
    source.add(" return {}", hand_over)
    source.add("return {}", finish(args, kwargs, tuple(storages), tuple(offsets), tuple(numbers)))
    return source.function("read", "args, kwargs")


class Given(NamedTuple):
    """A result that is one of the arguments: its position or name, and then its place in a list."""

    path: tuple[int | str, ...]


def write_finisher(device: Device, routine: Routine, results: Any) -> Finisher:
    """`results` is what the planner returned, with `Given` for its arguments."""
    source, plan = Source(), routine.plan
    given = [source.name(name) for name in ("args", "kwargs", "storages", "offsets", "numbers")]
    args, kwargs, operands, offsets, numbers = given
    made: list[Any] = [None] * len(plan.allocations)

    def result(each: Any) -> Any:
        if isinstance(each, Given):
            first, *rest = each.path
            found = (kwargs if isinstance(first, str) else args)[first]
            return found[rest[0]] if rest else found
        if isinstance(each, list | tuple):
            return (list if isinstance(each, list) else tuple)(map(result, each))
        if not isinstance(each, View):
            return each
        at, dtype = each.slot - plan.operands, DTYPES[each.element]
        made[at] = source.let(source.constant(Storage)(device.index, plan.allocations[at]))
        if each.span == plan.allocations[at]:
            make = maker(each.shape, each.strides, dtype, device)
        else:
            offset = each.offset // each.element.size
            make = partial(tensors.wrap, shape=each.shape, strides=each.strides, dtype=dtype, offset=offset)
        return source.let(source.constant(make)(made[at]))

    late = source.let(source.constant(routine.convert)(numbers)) if routine.conversions else ()
    # The tensors come first. If an exception lands before the run is posted, they die and nothing is left over.
    tensors_made = result(results)
    storages = source.name(f"(*storages, {source.text(tuple(made))[1:]}") if made else operands
    run = source.constant(tuple.__new__)(Run, (routine, storages, offsets, late, numbers))
    source.add("{}", source.constant(device.gate.post)(run, routine.nbytes, source.constant(routine).seconds))
    source.add("return {}", tensors_made)
    return source.function("finish", "args, kwargs, storages, offsets, numbers")
