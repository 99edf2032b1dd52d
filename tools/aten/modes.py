"""The ways to try an op. A mode yields fillings, given those that the CPU takes and those that it refuses."""

import math
from dataclasses import replace

import torch

from tools.aten.calls import arguments
from tools.aten.fillings import Blank, blanks_in, kind_of, map_blanks

_MOST_TENSORS = 8


def plain(op, taken, refused):
    yield from taken


def refusals(op, taken, refused):
    """With no good filling, these are the only way into the op, so more of them are tried."""
    yield from refused[: 4 if taken else 16]


def misfits(op, taken, refused):
    """One tensor is too short along its first or last axis, or lacks an axis. A kernel must not read past it."""
    for filling in taken[:1] or refused[:2]:
        for place, x in enumerate(blanks_in(filling)[:_MOST_TENSORS]):
            if math.prod(x.shape) > 1:
                yield _with_nth(filling, {place}, shape=(x.shape[0] - 1 or 2, *x.shape[1:]))
                yield _with_nth(filling, {place}, shape=(*x.shape[:-1], x.shape[-1] - 1 or 2))
                yield _with_nth(filling, {place}, shape=x.shape[1:])


def _with_nth(filling, places, **changes):
    numbers = iter(range(len(blanks_in(filling))))
    return map_blanks(lambda x: replace(x, **changes) if next(numbers) in places else x, filling)


def mixed(op, taken, refused):
    """Each tensor alone on the CPU, and each alone on the device."""
    for filling in taken[:1] or refused[:3]:
        every = set(range(len(blanks_in(filling))))
        for place in sorted(every)[:_MOST_TENSORS]:
            yield _with_nth(filling, {place}, on_cpu=True)
            if len(every) > 2:
                yield _with_nth(filling, every - {place}, on_cpu=True)


def gradients(op, taken, refused):
    """Every float tensor requires a gradient, and then only the first, which is also tried with the others moved."""
    for filling in (taken or refused)[: 0 if any(each.is_out for each in op._schema.arguments) else 2]:
        blanks = blanks_in(filling)
        floats = [i for i, x in enumerate(blanks) if x.dtype.is_floating_point or x.dtype.is_complex]
        if floats:
            yield _with_nth(filling, floats, requires_grad=True)
            yield (first := _with_nth(filling, floats[:1], requires_grad=True))
            yield _with_nth(first, set(range(len(blanks))) - {floats[0]}, on_cpu=True)


def numbers(op, taken, refused):
    """A number, or a 0-dim CPU tensor, in place of each tensor. PyTorch hands a kernel either."""
    takes_numbers = torch._C._should_allow_numbers_as_tensors(op._opname)
    for filling in taken[:1]:
        for argument in op._schema.arguments:
            if isinstance(blank := filling[argument.name], Blank) and not argument.is_write:
                yield filling | {argument.name: replace(blank, shape=(), on_cpu=True)}
                yield from (filling | {argument.name: number} for number in (2.5, 3, True, 1j) * takes_numbers)


_EXTREMES = {
    torch.uint8: {"number": (300, -1, -300, math.inf), "float": (300.0,), "int": (300,)},
    torch.float16: {"number": (70000, 1e39, 1j), "float": (7e4,), "int": ()},
}


def ranges(op, taken, refused):
    """Numbers that the tensors' dtype cannot hold."""
    for filling in taken[:1]:
        usual = next((x.dtype for x in blanks_in(filling)), None)
        for dtype, extremes in _EXTREMES.items():
            narrow = map_blanks(lambda x: replace(x, dtype=dtype) if x.dtype == usual else x, filling)
            narrow |= {"dtype": dtype} if "dtype" in narrow else {}
            for argument in op._schema.arguments:
                kind, name = kind_of(argument), argument.name
                if kind == "List[number]":
                    yield from (narrow | {name: [x] * len(filling[name])} for x in extremes["number"])
                elif "dim" not in name:
                    yield from (narrow | {name: x} for x in extremes.get(kind, ()))


def _with_sized_outs(op, filling):
    given, _ = arguments(op, filling, "cpu")
    op(**given)
    outs = [each.name for each in op._schema.arguments if each.is_out and isinstance(filling[each.name], Blank)]
    return filling | {name: replace(filling[name], shape=tuple(given[name].shape)) for name in outs}


def _first(value):
    return value[0] if isinstance(value, list) and value else value


def _with_first(filling, **blanks):
    lists = {name: [x, *filling[name][1:]] for name, x in blanks.items() if isinstance(filling[name], list)}
    return filling | blanks | lists


def overlap(op, taken, refused):
    """Each written tensor is expanded, overlaps itself, is one of the inputs, and lies partly over one."""
    written = [each.name for each in op._schema.arguments if each.is_write]
    sized = [_with_sized_outs(op, filling) for filling in taken if written]

    def worth(filling):
        return sum(math.prod(x.shape) > 1 for x in blanks_in(filling))

    for filling in sorted(sized, key=worth, reverse=True)[:1]:
        tensors = {name: x for name, value in filling.items() if isinstance(x := _first(value), Blank)}
        for name in filter(tensors.__contains__, written):
            target = replace(tensors[name], memory="shared")
            if math.prod(target.shape) > 1:
                for step in (0, 1):
                    yield _with_first(filling, **{name: replace(target, strides=(step,) * len(target.shape))})
            for other, source in list(tensors.items())[:4]:
                if other != name and source.dtype == target.dtype:
                    source = replace(source, memory="shared")
                    for offset in (0, 1):
                        moved = replace(target, pattern=source.pattern, offset=offset)
                        yield _with_first(filling, **{name: moved, other: source})


MODES = {mode.__name__: mode for mode in (plain, refusals, misfits, mixed, gradients, numbers, ranges, overlap)}
