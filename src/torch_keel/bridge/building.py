"""Runs a planner for one call, on its real sizes or on symbols for them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from torch_keel import lang as k
from torch_keel.bridge import keys, tensors
from torch_keel.bridge.dtypes import DTYPES, element_of
from torch_keel.bridge.finisher import Finisher, Given, Key, New, write_finisher
from torch_keel.bridge.maker import maker
from torch_keel.lang import size_code, symbols
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View
from torch_keel.runtime.device import Device
from torch_keel.runtime.launch import arguments
from torch_keel.runtime.launch.routine import Routine


class Request(NamedTuple):
    """A call that needs a plan."""

    planner: Callable[..., Any]
    label: str
    late: Collection[int | str]
    device: Device
    args: Sequence[Any]
    kwargs: dict[str, Any]


class Built(NamedTuple):
    """`results` is as `write_finisher` takes it."""

    plan: Plan
    routine: Routine
    results: Any
    finish: Finisher

    @property
    def weight(self) -> int:
        """Roughly in proportion to the memory that keeping it takes."""
        return 8 + self.routine.operands + 2 * len(self.routine.launches)


def build(request: Request, is_captured: bool = False) -> Built:
    plan = request.device.plan(request.label)
    plan.is_final = is_captured
    built = _Builder(request, plan, lambda sizes: sizes, lambda value: value).build()
    built.routine.plan = plan if is_captured else None
    return built


def build_symbolic(request: Request, key: Key) -> tuple[Built, size_code.SizesOf]:
    """The plan for a range of sizes, and the function that says if a key is among them and works out its values."""
    plan, trace = request.device.plan(request.label), symbols.Trace()
    plan.is_symbolic = True
    tuples: Iterator[tuple[int, Any]] = (pair for pair in enumerate(key) if type(pair[1]) in keys.SIZES)

    def as_symbols(sizes: Sequence[int]) -> Sequence[int]:
        place, found = next(tuples)  # the builder meets them in the order in which they went into the key
        symbols.note(found == tuple(sizes))
        return trace.inputs(place, found)

    try:
        built = _Builder(request, plan, as_symbols, trace.keep).build()
        symbols.pinned([convert for _, convert in built.routine.conversions])  # they run after the trace has closed
        symbols.note(next(tuples, None) is None)
        return built, size_code.write(trace)
    finally:
        trace.close()


class _Builder:
    """Turns a call's arguments into a planner's, and the planner's results into recipes for the call's."""

    def __init__(
        self, request: Request, plan: Plan, sizes: Callable[[Sequence[int]], Sequence[int]], keep: arguments.Keep
    ) -> None:
        self._request, self._plan, self._sizes, self._keep = request, plan, sizes, keep
        self._here = tensors.torch_device(request.device.index)
        self._given: dict[int, Given] = {}  # by the id of the view
        self._numbers = itertools.count()

    def build(self) -> Built:
        request, plan = self._request, self._plan
        args = [self._argument(arg, (i,)) for i, arg in enumerate(request.args)]
        kwargs = {word: self._argument(arg, (word,)) for word, arg in request.kwargs.items()}
        results = self._recipe(request.planner(plan, *args, **kwargs))
        routine = request.device.routine(plan, self._keep)
        return Built(plan, routine, results, write_finisher(request.device, routine, results))

    def _argument(self, arg: Any, path: tuple[int | str, ...]) -> Any:
        is_late = path[0] in self._request.late
        if isinstance(arg, list | tuple):
            if keys.holds_sizes(arg, is_late):
                return list(self._sizes(arg))
            return [self._argument(each, (*path, i)) for i, each in enumerate(arg)]
        if isinstance(arg, Tensor) and arg.device == self._here:
            shape, strides = self._sizes(arg.shape), self._sizes(arg.stride())
            view = self._plan.operand(element_of(arg.dtype), shape, strides, keys.misalignment(arg.data_ptr()))
            self._given[id(view)] = Given(path)
            return view
        if is_late and (type(arg) in keys.NUMBERS or (isinstance(arg, Tensor) and arg.is_cpu and not arg.dim())):
            return k.Late(next(self._numbers), getattr(arg, "dtype", type(arg)))
        if isinstance(arg, Tensor):
            raise RuntimeError(
                f"{self._plan.name}: Expected all tensors to be on the same device, but found at least two devices, "
                f"{self._here} and {arg.device}! Move one of them with .to()."
            )
        return self._sizes([arg])[0] if type(arg) is int else arg

    def _recipe(self, result: Any) -> Any:
        plan = self._plan
        if isinstance(result, list | tuple):
            return (list if isinstance(result, list) else tuple)(map(self._recipe, result))
        if id(result) in self._given:
            return self._given[id(result)]
        if not isinstance(result, View):
            return self._keep(result)
        assert result.slot in plan.scratch, f"{plan.name}: a result is an argument, or has new memory of its own"
        plan.keep(result)
        is_whole = result.span == plan.allocations[result.slot - plan.operands]
        offset = None if is_whole else result.offset // result.element.size
        make, layout = maker(self._request.device, DTYPES[result.element], result.shape, result.strides, offset)
        return New(result.slot, make, self._keep(layout))


def described(built: Built, sizes: Sequence[Any] = ()) -> list[object]:
    """All that a run with these sizes would do, for comparing a symbolic plan with one of real sizes."""
    routine, bases = built.routine, range(0, 1 << 62, 1 << 44)

    def plain(value: Any) -> Any:
        if isinstance(value, symbols.Sized):
            return symbols.resolved(value, sizes)
        return (
            [plain(each) for each in value] if isinstance(value, list | tuple) and type(value) is not bytes else value
        )

    def write(form: arguments.Form, values: arguments.Values) -> int:
        found.append(form.pack(*values))
        return 0

    effects = routine.effects
    found: list[object] = [routine.scratch, effects.reads, effects.writes, [each[0] for each in routine.conversions]]
    found += map(plain, ([*routine.allocations.values()], [*effects.overwritten.items()]))
    found.append(plain(plain(built.results)))
    for launch in routine.launches:
        found += [launch.program, launch.waits, launch.varies, launch.reads, plain(launch.groups), plain(launch.cost)]
        write(launch.form, arguments.fill(launch.form, bases, itertools.repeat(0), sizes, write))
    return found
