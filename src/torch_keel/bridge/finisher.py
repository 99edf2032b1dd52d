"""Writes the second of the two functions on a hot op's path: it makes the results, and posts the run."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch_keel.bridge.maker import Make
from torch_keel.lang.symbols import Sized, resolved
from torch_keel.plans.codegen import Source
from torch_keel.runtime.device import Device
from torch_keel.runtime.launch.routine import Routine
from torch_keel.runtime.storage.storage import Storage

Key = tuple[object, ...]
# Takes a call's arguments, the operands' storages and offsets, the late numbers, and what depends on the sizes.
Finisher = Callable[[Sequence[Any], dict[str, Any], tuple[Storage, ...], Sequence[int], Sequence[Any], Any], Any]
Entry = tuple[Finisher, tuple[Any, ...]]  # with those values, for one key

_MOST_WRITTEN_OUT = 16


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
            made[each.slot] = source.instance(Storage, device.index, nbytes)
            layout = resolved(each.layout, sizes) if type(each.layout) is Sized else source.constant(each.layout)
            return source.let(source.constant(each.make)(made[each.slot], layout))
        return type(each)(map(result, each)) if type(each) in (list, tuple) else resolved(each, sizes)

    if len(routine.conversions) > _MOST_WRITTEN_OUT:
        late = source.let(source.constant(routine.convert)(numbers))
    else:
        late = tuple(source.let(source.constant(convert)(numbers[place])) for place, convert in routine.conversions)
    # The tensors come first. If an exception lands before the run is posted, they die and nothing is left over.
    tensors_made = result(results)
    storages = operands + tuple(made.values()) if made else operands
    run = routine, storages, offsets, late, sizes, numbers
    nbytes = resolved(routine.nbytes, sizes)
    source.add("{}", source.constant(device.gate.post)(run, nbytes, source.constant(routine).seconds))
    source.add("return {}", tensors_made)
    return source.function("finish", parameters)
