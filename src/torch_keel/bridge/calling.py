"""Writes the two functions on a hot op's path: one reads a call's arguments, and one makes its results."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from torch_keel.bridge import tensors
from torch_keel.bridge.keys import LISTS, holds_flags, holds_sizes, number_key, tensor_key
from torch_keel.bridge.maker import Make
from torch_keel.lang.symbols import Sized, resolved
from torch_keel.plans.codegen import Source
from torch_keel.runtime.calls import Run
from torch_keel.runtime.device import Device
from torch_keel.runtime.launch.routine import Routine
from torch_keel.runtime.storage import leases
from torch_keel.runtime.storage.storage import Storage

Key = tuple[object, ...]
Reader = Callable[[Sequence[Any], dict[str, Any]], Any]  # takes a call's arguments, and gives the op's results
# The same, given also the operands' storages and offsets, the late numbers, and what depends on the sizes.
Finisher = Callable[[Sequence[Any], dict[str, Any], Sequence[Storage], Sequence[int], Sequence[Any], Any], Any]
Entry = tuple[Finisher, tuple[Any, ...]]  # with those values, for one key

_CONSTANTS = (type(None), str, torch.dtype, torch.layout, torch.memory_format, torch.device)


def write_reader(
    given: Mapping[int | str, Any],
    late: Collection[int | str],
    context: Sequence[Callable[[], object]],
    entries: Mapping[Key, Entry],
    find: Callable[[Key], Entry | None],
    in_place: bool,
    general: Reader,
) -> Reader:
    """For calls whose arguments have the same types as these, by position or name, it does what `general` does.

    It hands over to that for anything unusual, and for a key that neither `entries` nor `find` has.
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
            elif kind in LISTS and holds_sizes(example, place in late):
                key += (list, source.constant(tuple)(arg))
            elif kind in LISTS and holds_flags(example, place in late):
                key.append(source.constant(bytes)(arg))
            elif kind in _CONSTANTS:
                key.append(arg)
            else:
                return general
        if not storages:
            key.append(source.constant(tensors.index_of)(kwargs.get("device")))
        whole = source.let(tuple(key))
        entry = source.variable()
        source.add("{} = {} or {}", entry, source.constant(entries.get)(whole), source.constant(find)(whole))
    source.add("except KeyError: {} = None", entry)
    shared = " or {1} is {%d}" * (len(storages) - 1) % tuple(range(2, len(storages) + 1)) if in_place else ""
    source.add(f"if {{0}} is None{shared}:", entry, *storages)
    source.add(" return {}", hand_over)
    source.add(
        "return {}",
        entry[source.name("0")](args, kwargs, tuple(storages), tuple(offsets), tuple(numbers), entry[source.name("1")]),
    )
    return source.function("read", "args, kwargs")


class Given(NamedTuple):
    """A result that is one of the arguments: its position or name, and then its place in a list."""

    path: tuple[int | str, ...]


class New(NamedTuple):
    """A result in memory of its own."""

    slot: int
    make: Make
    layout: Any


def write_finisher(device: Device, routine: Routine, results: Any) -> Finisher:
    """`results` is what the planner returned, with `Given` or `New` for each view, and `Sized` for each symbol."""
    source, parameters = Source(), "args, kwargs, storages, offsets, numbers, sizes"
    args, kwargs, operands, offsets, numbers, sizes = map(source.name, parameters.split(", "))
    made: dict[int, Any] = dict.fromkeys(routine.allocations)

    def result(each: Any) -> Any:
        if isinstance(each, Given):
            first, *rest = each.path
            found = (kwargs if isinstance(first, str) else args)[first]
            return found[rest[0]] if rest else found
        if isinstance(each, New):
            nbytes = resolved(routine.allocations[each.slot], sizes)
            made[each.slot] = source.let(source.constant(Storage)(device.index, nbytes))
            layout = resolved(each.layout, sizes) if type(each.layout) is Sized else source.constant(each.layout)
            return source.let(source.constant(each.make)(made[each.slot], layout))
        return type(each)(map(result, each)) if type(each) in (list, tuple) else resolved(each, sizes)

    late = source.let(source.constant(routine.convert)(numbers)) if routine.conversions else ()
    # The tensors come first. If an exception lands before the run is posted, they die and nothing is left over.
    tensors_made = result(results)
    storages = source.name(f"(*storages, {source.text(tuple(made.values()))[1:]}") if made else operands
    run = source.constant(tuple.__new__)(Run, (routine, storages, offsets, late, sizes, numbers))
    nbytes = resolved(routine.nbytes, sizes)
    source.add("{}", source.constant(device.gate.post)(run, nbytes, source.constant(routine).seconds))
    source.add("return {}", tensors_made)
    return source.function("finish", parameters)
