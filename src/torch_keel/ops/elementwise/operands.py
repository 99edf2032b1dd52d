"""The dtypes of an elementwise op's operands, and the numbers that it takes. The CPU is asked, so that we agree."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload

from torch_keel import lang as k
from torch_keel.bridge import ask_cpu
from torch_keel.bridge.dtypes import DTYPES, element_of
from torch_keel.lang.symbols import pinned
from torch_keel.plans.view import View

_NUMERIC = {"Tensor", "number", "float"}


class Argument(NamedTuple):
    """How an expression gets one of its arguments.

    With no `type`, it gets `constant` as a Python value. With one, it gets a traced value of that type: `constant` if
    there is one, and otherwise the kernel's next input.
    """

    type: k.Type | None = None
    element: k.Element | None = None  # to round it to
    constant: Any = None

    def traced(self, inputs: Iterator[Any]) -> Any:
        if self.type is None:
            return self.constant
        value = next(inputs) if self.constant is None else k.const(self.constant, self.type)
        return k.cast(k.rounded(value, self.element) if self.element else value, self.type)


def is_numeric(parameter: Any) -> bool:
    return str(parameter.type).removeprefix("Optional[").removeprefix("List[").rstrip("]") in _NUMERIC


def constant(x: Any) -> Any:
    """The number in a value that is known while tracing, else None."""
    if isinstance(x, k.Complex):
        return constant(x.real) if constant(x.imag) == 0 else None
    return x.detail if x.op == "const" else None


class _Tensor(NamedTuple):
    """Describes a CPU tensor of one element or none, to make when asking the CPU. Unlike a tensor, it can be a key."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    value: Any = 1


def _sketch(value: Any) -> Any:
    """As much of an argument as dtype promotion looks at, in a form that can be a key."""
    if isinstance(value, View):
        return _Tensor(DTYPES[value.element], tuple(min(size, 1) for size in value.shape))
    if isinstance(value, k.Late):
        return _Tensor(value.kind, ()) if isinstance(value.kind, torch.dtype) else value.kind(1)
    return pinned(value)


def _on_cpu(op: OpOverload, sketches: Sequence[Any]) -> tuple[list[Any], Any]:
    values = [
        torch.full(x.shape, x.value, dtype=x.dtype, device="cpu") if isinstance(x, _Tensor) else x for x in sketches
    ]
    tensor = next(x for x in values if isinstance(x, torch.Tensor))
    args, kwargs = [], {}
    for value, parameter in zip(values, op._schema.arguments):
        is_wrapped = "Tensor" in str(parameter.type) and isinstance(value, int | float | complex)
        if is_wrapped and not torch._C._should_allow_numbers_as_tensors(op._opname):
            value = torch.tensor(value, device="cpu").to(torch.result_type(tensor, value))
        if parameter.kwarg_only:
            kwargs[parameter.name] = value
        else:
            args.append(value)
    return args, op(*args, **kwargs)


def _ask(op: OpOverload, sketches: Sequence[Any]) -> tuple[list[Any], Any]:
    return ask_cpu.on_stand_ins(lambda: _on_cpu(op, sketches))


def promote(op: OpOverload, functional: OpOverload, values: Sequence[Any]) -> tuple[k.Element, list[k.Element]]:
    """The element that the operands meet in, and those of the results."""
    return _promote(op, functional, torch.get_default_dtype(), *map(_sketch, values))


@functools.lru_cache(4096, typed=True)
def _promote(op: OpOverload, functional: OpOverload, _default: Any, *sketches: Any) -> Any:
    if op is not functional:
        _ask(op, sketches)
    args, results = _ask(functional, sketches)
    dtypes = [result.dtype for result in (results if isinstance(results, tuple) else (results,))]
    common = dtypes[0]
    from_complex = isinstance(args[0], torch.Tensor) and args[0].is_complex() and not common.is_complex
    if common is torch.bool or from_complex:
        common = torch.result_type(args[0], next(x for x in (*args[1:2], args[0]) if x is not None))
    return element_of(common), [element_of(dtype) for dtype in dtypes]


@functools.cache
def _cpu_saturates_bounds() -> bool:
    """PyTorch 2.16 takes a bound beyond an integer dtype as no bound. Earlier ones raise, or wrap it round."""
    return ask_cpu.on_stand_ins(lambda: torch.zeros((), dtype=torch.uint8, device="cpu").clamp(min=-1).item() == 0)


def checked(
    op: OpOverload,
    values: Sequence[Any],
    place: int,
    common: k.Element,
    suspect: Callable[[Any], bool] | None,
    is_bound: bool = False,
) -> Any:
    """The number at a place. A rare one, such as one too large for the dtype, is tried on the CPU, which may raise."""
    sketches, dtype = [_sketch(value) for value in values], DTYPES[common]
    is_float = dtype.is_floating_point or dtype.is_complex
    info = torch.finfo(dtype) if is_float else torch.iinfo(torch.uint8 if dtype is torch.bool else dtype)
    low, high = info.min, info.max

    @functools.lru_cache(8)
    def try_on_cpu(number: Any, elements: float = 1) -> Any:
        given = [x._replace(value=elements) if isinstance(x, _Tensor) else x for x in sketches]
        mine = sketches[place]
        given[place] = mine._replace(value=number) if isinstance(mine, _Tensor) else number
        return _ask(op, given)[1]

    @functools.cache
    def rounds_first() -> bool:
        """Some ops, such as `add`, round a number to float16 before they compute, so that a large one is infinite."""
        try:
            pairs = [(try_on_cpu(1.1 * high, x), try_on_cpu(math.inf, x)) for x in (0.001, low, high)]
        except RuntimeError:
            return False
        return all(torch.allclose(a, b, equal_nan=True) for a, b in pairs if isinstance(a, torch.Tensor))

    def tried(number: Any) -> Any:
        try_on_cpu(number)
        if dtype is torch.bool:
            return bool(number)
        number = number if dtype.is_complex else number.real
        if is_bound and not is_float and _cpu_saturates_bounds():
            return min(max(number, low), high)
        if dtype is torch.float16 and abs(number) > high and rounds_first():
            return torch.tensor(number, dtype=dtype, device="cpu").item()
        return number if is_float or math.isfinite(number) else 0

    def check(number: Any) -> Any:
        if type(number) is complex or not low <= number <= high or (suspect and suspect(number)):
            return tried(number)
        return number

    value, convert = values[place], tried if dtype is torch.bool else check
    return value.map(convert) if isinstance(value, k.Late) else convert(value)
