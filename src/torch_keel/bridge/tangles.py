"""Asks the CPU what an op does when it writes memory that overlaps itself, or another argument.

PyTorch has no general rule. Some ops refuse, some give the usual result, and some give one that shows the order in
which they write. So the op is tried on small CPU tensors that overlap in the same way, and again on some that do not.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from torch_keel.bridge import ask_cpu, overlap, registry, tensors
from torch_keel.bridge.arguments import by_name, tensors_in
from torch_keel.bridge.layouts import layout_of
from torch_keel.plans.view import Shape, dense_strides
from torch_keel.runtime.storage.leases import number_of

_REASON = "what it writes overlaps in memory, and the result depends on the CPU's order of writing"
_REFUSALS = ("memory location", "overlap")  # PyTorch's messages have one of these
_MOST_ELEMENTS = 4096  # with a larger tensor, every size is cut down for the trial
_CUT_SIZE = 3
# The CPU's kernels for these trust their indices, and would write out of bounds on those that a trial makes up.
_NO_TRIAL = ("_convert_indices_from_coo_to_csr", "_convert_indices_from_csr_to_coo")


@dataclass(frozen=True)
class _Sketch:
    """Describes a CPU tensor for the trial."""

    number: int  # the same for arguments that are one object
    dtype: torch.dtype
    shape: Shape
    strides: Shape
    memory: int  # the same for tensors that overlap
    offset: int  # in elements


def needs_cpu(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether only the CPU can give the CPU's result. Raises if the CPU refuses the overlap."""
    given = tensors_in([*args, *kwargs.values()])
    written = [
        (name, target)
        for place, name in _written(op)
        for target in tensors_in(args[place] if place < len(args) else kwargs.get(name))
    ]
    repeats = any(not x.is_contiguous() and overlap.may_repeat(layout_of(x)) for _, x in written)
    if not repeats and len({number_of(x.data_ptr()) for x in given}) == len(given):
        return False  # the usual case, which must be quick
    values = by_name(op, args, kwargs)
    pairs = [
        (target, other)
        for name, target in written
        for place, value in values.items()
        for other in (tensors_in(value) if place != name else ())
        if overlap.is_visible(target, other) and not _is_in_place(op, target, other, args)
    ]
    if not (pairs or repeats):
        return False
    if op._opname in _NO_TRIAL:
        raise RuntimeError(f"{op._opname}: its output must not overlap itself or an input")
    refusal, differs = _trial(op, _sketched(values, given, pairs))
    if refusal:
        raise RuntimeError(f"{op._opname}: {refusal}")
    return differs or repeats


def guarded(op: OpOverload, kernel: Callable[..., Any]) -> Callable[..., Any]:
    """For a kernel that reads all its inputs before it writes."""
    if not _written(op):
        return kernel

    def run(*args: Any, **kwargs: Any) -> Any:
        return registry.fallback(op, args, kwargs, _REASON) if needs_cpu(op, args, kwargs) else kernel(*args, **kwargs)

    return run


def guard(*names: str) -> None:
    """Makes registered ops `guarded`."""
    for name in names:
        if op := registry.find(name):
            registry.OPS[name] = guarded(op, registry.OPS[name])


def let_source_overlap(name: str) -> None:
    """Lets the last argument of a registered op be a part of the first, as in `x.fill_(x[0])`, if the CPU does."""
    op: Any = registry.find(name)
    kernel = registry.OPS[name]
    from_a_copy = guarded(op, lambda *args: kernel(*args[:-1], args[-1].clone()))

    def run(*args: Any) -> Any:
        return (from_a_copy if overlap.share_storage(args[0], args[-1]) else kernel)(*args)

    registry.OPS[name] = run


@functools.cache
def _written(op: OpOverload) -> list[tuple[int, str]]:
    """The places and names of what it writes. Another library's op is not tried, since it may do more than compute."""
    arguments = op._schema.arguments if op.namespace == "aten" else ()
    return [(place, argument.name) for place, argument in enumerate(arguments) if argument.is_write]


def _is_in_place(op: OpOverload, target: Tensor, other: Tensor, args: Sequence[Any]) -> bool:
    """The common overlaps, which need no trial: the op's in-place form would write the same."""
    if not overlap.is_same_view(target, other):
        return False
    return torch.Tag.pointwise in op.tags or (any(other is x for x in args[:1]) and hasattr(Tensor, f"{op._opname}_"))


def _sketched(values: Mapping[str, Any], given: list[Tensor], pairs: list[tuple[Tensor, Tensor]]) -> tuple[Any, ...]:
    """The arguments' names and values, in a form that can be a key."""
    numbers = {id(x): number for number, x in enumerate(given)}
    starts = {id(x): x.data_ptr() for x in given}  # where the memory under each begins, with all that it overlaps
    for pair in pairs * 2:
        starts |= dict.fromkeys(map(id, pair), min(starts[id(x)] for x in pair))
    tangled = {id(x) for pair in pairs for x in pair}
    memories = {starts[each]: numbers[each] for each in sorted(tangled, key=numbers.__getitem__)}
    is_large = any(max(x.numel(), len(overlap.bytes_of(x)) // x.itemsize) > _MOST_ELEMENTS for x in given)

    def sketch(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return tuple(map(sketch, value))
        if not isinstance(value, Tensor):
            return None if isinstance(value, torch.Generator) else (type(value), value)
        shape, strides, key = tuple(value.shape), value.stride(), id(value)
        offset = (value.data_ptr() - starts[key]) // value.itemsize
        if is_large:
            shape, offset = tuple(min(size, _CUT_SIZE) for size in shape), min(offset, 1)
            strides = tuple(new * bool(old) for new, old in zip(dense_strides(shape, layout_of(value).order), strides))
        memory = memories[starts[key]] if key in tangled else numbers[key]
        return _Sketch(numbers[key], value.dtype, shape, strides, memory, offset)

    return tuple((name, sketch(value)) for name, value in values.items())


@functools.lru_cache(1024)
def _trial(op: OpOverload, sketches: tuple[Any, ...]) -> tuple[str | None, bool]:
    """The CPU's refusal, if any, and whether the overlap changes the result."""
    tangled, apart = (ask_cpu.on_stand_ins(lambda: _outcome(op, sketches, each)) for each in (False, True))
    if isinstance(tangled, str) or isinstance(apart, str):
        is_refusal = isinstance(tangled, str) and any(words in tangled for words in _REFUSALS)
        return str(tangled) if is_refusal else None, type(tangled) is not type(apart)
    alike = (a.shape == b.shape and torch.allclose(a, b, 1e-3, equal_nan=True) for a, b in zip(tangled, apart))
    return None, not ask_cpu.on_stand_ins(lambda: all(alike))


def _outcome(op: OpOverload, sketches: tuple[Any, ...], apart: bool) -> list[Tensor] | str:
    """What the op wrote, or its error message."""
    found = _sketches_in([value for _, value in sketches])
    memories: dict[int, Tensor] = {}
    has_floats = any(each.dtype.is_floating_point or each.dtype.is_complex for each in found)

    @functools.cache
    def tensor(sketch: _Sketch) -> Tensor:
        if sketch.memory not in memories:
            sharing = [each for each in found if each.memory == sketch.memory]
            # A few of the CPU's kernels ignore an output's strides, so there is room for a dense one too.
            layouts = [(x, strides) for x in sharing for strides in (x.strides, dense_strides(x.shape))]
            size = max(tensors.span(x.shape, strides, x.offset) * x.dtype.itemsize for x, strides in layouts)
            memories[sketch.memory] = _values(-(-size // sketch.dtype.itemsize), sketch.dtype, has_floats)
        blank = torch.empty(0, dtype=sketch.dtype, device="cpu")
        return blank.set_(memories[sketch.memory].untyped_storage(), sketch.offset, sketch.shape, sketch.strides)

    def made(value: Any) -> Any:
        if isinstance(value, _Sketch):
            return tensor(value).clone() if apart else tensor(value)
        if value and isinstance(value[0], type):
            return value[1]
        return None if value is None else list(map(made, value))

    values = {name: made(value) for name, value in sketches}
    if any(argument.name == "generator" for argument in op._schema.arguments):
        values["generator"] = torch._C.Generator()  # the same numbers each time, and the user's are not used up
    for name in ask_cpu.pivots_of(op):
        values[name].fill_(1)
    try:
        op(**values)
    except Exception as error:
        return str(error)
    return tensors_in([values.get(name) for _, name in _written(op)])


def _sketches_in(value: object) -> list[_Sketch]:
    if isinstance(value, list | tuple):
        return [sketch for each in value for sketch in _sketches_in(each)]
    return [value] if isinstance(value, _Sketch) else []


def _values(count: int, dtype: torch.dtype, beside_floats: bool) -> Tensor:
    """Varied, and in the domain of most ops. Integers beside floats are likely to be indices, which few ops check."""
    steps = torch.arange(count, device="cpu")
    if dtype.is_floating_point or dtype.is_complex:
        return ((steps * 11 % 31 + 1) / 32).to(dtype)
    return (steps % 3 % 2 * (dtype is torch.bool or not beside_floats)).to(dtype)
