"""Tensors as a kernel sees them, and shared memory. Both are indexed by coordinates, which are checked."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, NoReturn, TypeAlias

import torch

from torch_keel import lang as k
from torch_keel.bridge.dtypes import DTYPES, element_of
from torch_keel.lang.ir import Block
from torch_keel.lang.trace import current
from torch_keel.language._state import Extent, Split, state
from torch_keel.language._values import (
    Integer,
    Number,
    Value,
    alike,
    common_type,
    extent_of,
    integer,
    lacking,
    unwrapped,
)
from torch_keel.plans.view import dense_strides

Index: TypeAlias = "Integer | tuple[Integer, ...]"
_Store = tuple[Sequence[k.Value], k.Condition, k.Value]  # the coordinates, whether they are inside, and the value


class TooLargeError(k.KernelError):
    """This device has too little of something for one variant of a kernel."""


class Tensor:
    """A kernel's tensor argument, or shared memory. `x[i, j]` reads one element, and `x[i, j] = v` writes one."""

    _not_a_number = "this is a whole tensor, and a kernel works on its elements: index it, as in `x[i]`"

    shape: tuple[Integer, ...]
    """The sizes. Those of an argument are known only when the kernel runs."""

    def __init__(
        self, name: str, element: k.Element, shape: Sequence[Integer], strides: k.Sizes, is_empty: bool = False
    ) -> None:
        self._name, self._element, self._strides, self.shape = name, element, strides, tuple(shape)
        self._sizes: k.Sizes = [unwrapped(size) for size in shape]
        self._is_empty, self._block = is_empty, current().block

    @property
    def ndim(self) -> int:
        return len(self._sizes)

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self._element]

    def __getitem__(self, index: Index) -> Value:
        at = self._coordinates(index)
        return Value(self._load(at, self._require_inside(index, at)))

    def __setitem__(self, index: Index, value: Number) -> None:
        at, stored = self._coordinates(index), self._storable(value)
        self._store(at, self._require_inside(index, at), stored)

    def get(self, index: Index, default: Number = 0) -> Value:
        """The element, or the default if the index is out of range. Here a negative index is always out of range."""
        at = self._coordinates(index, from_the_end=False)
        inside = _all([self._is_inside(each, size) for each, size in zip(at, self._sizes)])
        found, other = alike(Value(self._load(at, inside)), default)
        return Value(k.where(inside, found, other))

    def atomic_add(self, index: Index, value: Number) -> Value:
        """Adds to an element that other invocations may be changing too, and gives what it held before."""
        return self._update("add", index, value)

    def atomic_max(self, index: Index, value: Number) -> Value:
        """As `atomic_add`, to keep the larger. It is for integers."""
        return self._update("max", index, value)

    def atomic_min(self, index: Index, value: Number) -> Value:
        """As `atomic_add`, to keep the smaller. It is for integers."""
        return self._update("min", index, value)

    def _refuse(self, *_: object) -> NoReturn:
        raise k.KernelError(self._not_a_number)

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _refuse
    __bool__ = __iter__ = _refuse

    if not TYPE_CHECKING:  # or an editor would take any name for good

        def __getattr__(self, name: str) -> NoReturn:
            raise lacking(name, f"a kernel's tensor has no `{name}`. Work on its elements, as in `{self._name}[i]`")

        def __len__(self) -> NoReturn:
            raise k.KernelError(f"`len` needs a Python integer: write `{self._name}.shape[0]`")

    def __repr__(self) -> str:
        return f"<a kernel's tensor {self._name}: {self.ndim} axes of {self.dtype}>"

    def _coordinates(self, index: Index, from_the_end: bool = True) -> list[k.Value]:
        given = index if isinstance(index, tuple) else (index,)
        if len(given) != self.ndim or any(x is None or x is ... or isinstance(x, slice) for x in given):
            example = ", ".join("ijklmnpq"[: self.ndim]) or "()"
            raise k.KernelError(
                f"`{self._name}` takes one integer for each of its axes: write `{self._name}[{example}]`"
            )
        wrapped = [size + x if from_the_end and type(x) is int and x < 0 else x for x, size in zip(given, self.shape)]
        return [integer(each, "an index") for each in wrapped]

    def _storable(self, value: Number) -> k.Value:
        given = unwrapped(value)
        if common_type(given).is_complex and not self._element.type.is_complex:
            raise k.KernelError(f"`{self._name}` is {self.dtype}, and cannot hold a complex number: store its `.real`")
        return k.cast(given, self._element.type)

    @staticmethod
    def _is_inside(index: k.Value, size: k.Size) -> k.Value:
        type_ = k.u64 if index.type.bits == 64 else k.unsigned(k.index_type())  # a negative index becomes a huge one
        return k.cast(k.cast(index, k.signed(type_)), type_) < k.cast(size, type_)

    def _require_inside(self, written: Index, at: Sequence[k.Value]) -> k.Condition:
        now, tests = state(), []
        if not now.checked and not self._is_empty:
            return True
        given = written if isinstance(written, tuple) else (written,)
        for axis, (index, size) in enumerate(zip(at, self._sizes)):
            if now.is_surely_inside(_bound(given[axis]), extent_of(self.shape[axis]) or 0):
                continue
            if now.run and (lane := _lane(index)) is not None:  # a vector is inside or outside as a whole
                index = now.run.indices[lane - lane % min(now.splits.get(id(size), Split()).width, now.run.width)]
            tests.append(self._is_inside(index, size))
            message = f"index {{}} is out of range for axis {axis} of `{self._name}`, whose size is {{}}"
            now.require(tests[-1], IndexError, message, index, size)
        return _all(tests)

    def _offset(self, at: Sequence[k.Value], inside: k.Condition) -> k.Value:
        """Outside the tensor it is 0, so that a load needs no branch."""
        terms = (k.cast(index, k.index_type()) * stride for index, stride in zip(at, self._strides))
        return k.where(inside, sum(terms, k.const(0, k.index_type())), 0)

    def _update(self, op: str, index: Index, value: Number) -> Value:
        at, old = self._coordinates(index), k.var(k.const(0, self._element.type))
        if common_type(unwrapped(value)).real.is_float and self._element.type.is_integer:
            raise k.KernelError(f"`{self._name}` is {self.dtype}: convert the value with `.to({self.dtype})`")
        given, inside = self._storable(value), self._require_inside(index, at)
        with k.when(inside):
            old.value = self._atomic(op, self._offset(at, True), given)
        return Value(old.value)

    def _load(self, at: Sequence[k.Value], inside: k.Condition) -> k.Value:
        raise NotImplementedError

    def _store(self, at: Sequence[k.Value], inside: k.Condition, value: k.Value) -> None:
        raise NotImplementedError

    def _atomic(self, op: str, offset: k.Value, value: k.Value) -> k.Value:
        raise NotImplementedError


def _bound(index: Integer) -> Extent | int | None:
    """The size that an axis needs for this index, if the host can tell."""
    return index._below if isinstance(index, Value) else index + 1 if index >= 0 else -index


def _all(tests: Sequence[k.Value]) -> k.Condition:
    return tests[0] & _all(tests[1:]) if tests else True


def _lane(index: k.Value) -> int | None:
    """Its place in the run of a `group_range`, if it is one of those indices and no branch has been taken since."""
    run = state().run
    if run is None or run.block is not current().block:
        return None
    return next((lane for lane, each in enumerate(run.indices) if each is index), None)


class Operand(NamedTuple):
    """What a launch passes for a tensor."""

    buffer: k.Buffer
    sizes: k.Sizes
    strides: k.Sizes
    split: Split
    is_empty: bool


class Argument(Tensor):
    """A tensor in memory. Unless their order matters, its accesses are joined into vectors, and none is repeated."""

    def __init__(self, name: str, place: int, operand: Operand, in_order: bool) -> None:
        shape = [
            Value(k.cast(size, k.index_type()), equals=Extent(place, axis)) for axis, size in enumerate(operand.sizes)
        ]
        super().__init__(name, operand.buffer.element, shape, operand.strides, operand.is_empty)
        self._place, self._buffer, self._width = place, operand.buffer, 1 if in_order else int(operand.split.width)
        self._may_reuse = not (in_order or state().examination)
        self._loaded: dict[object, tuple[Block, list[k.Value]]] = {}
        self._held: dict[object, list[_Store]] = {}
        if shape:
            state().splits[id(self._sizes[-1])] = operand.split

    def _vector(self, at: Sequence[k.Value]) -> tuple[list[k.Value], int, int] | None:
        """The coordinates of the vector that holds an element, its length, and the element's place in it."""
        run = state().run
        if not (run and at) or (lane := _lane(at[-1])) is None or any(_lane(each) is not None for each in at[:-1]):
            return None
        width = min(self._width, run.width)
        return ([*at[:-1], run.indices[lane - lane % width]], width, lane % width) if width > 1 else None

    def _load(self, at: Sequence[k.Value], inside: k.Condition) -> k.Value:
        state().read.add(self._place)
        if self._is_empty:
            return k.const(0, self._element.type)
        start, width, lane = self._vector(at) or (at, 1, 0)
        found = self._loaded.get(key := (inside is True, width, *map(id, start)))
        if not (found and found[0].open and self._may_reuse):
            found = self._loaded[key] = current().block, self._buffer.load(self._offset(start, inside), width)
        return found[1][lane]

    def _store(self, at: Sequence[k.Value], inside: k.Condition, value: k.Value) -> None:
        now = state()
        now.written.add(self._place)
        if self._is_empty:
            return
        if now.run:
            now.rewritten |= {self._place} & now.run.written
            now.run.written.add(self._place)
        if now.run and (vector := self._vector(at)):
            start, width, _ = vector
            held = self._held.setdefault(key := (self._place, *map(id, start)), [])
            held.append((at, inside, value))
            now.run.stores[key] = partial(self._write_held, held, width)
        else:
            self._write(at, inside, [value])

    def _write_held(self, held: list[_Store], width: int) -> None:
        if len(held) == width:
            self._write(*held[0][:2], [value for *_, value in held])
        else:
            for at, inside, value in held:
                self._write(at, inside, [value])

    def _write(self, at: Sequence[k.Value], inside: k.Condition, values: Sequence[k.Value]) -> None:
        with nullcontext() if inside is True else k.when(inside):
            self._buffer.store(self._offset(at, True), values)

    def _atomic(self, op: str, offset: k.Value, value: k.Value) -> k.Value:
        now, element, target = state(), self._element, k.current_target()
        now.read.add(self._place)
        now.written.add(self._place)
        is_float_sum = op == "add" and element is k.float32
        if not (is_float_sum or target.has_atomic(op, element)):
            allowed = [name for name in ("int32", "uint32", "int64") if target.has_atomic(op, k.ELEMENTS[name])]
            raise k.KernelError(
                f"`atomic_{op}` cannot change {self.dtype} on this device. Make `{self._name}` one of "
                f"{', '.join(allowed + ['float32'] * (op == 'add'))}"
            )
        now.adds_floats |= is_float_sum
        now.varies = True  # invocations that want one element take turns
        return k.const(0, element.type) if self._is_empty else self._buffer.atomic(op, offset, value)


class _Shared(Tensor):
    """Its elements are held in the type that they are computed as."""

    def __init__(self, shape: Sequence[int], element: k.Element) -> None:
        super().__init__("shared memory", element, shape, dense_strides(shape))
        self._array = k.shared(element.type, math.prod(shape))

    def _load(self, at: Sequence[k.Value], inside: k.Condition) -> k.Value:
        return self._array[self._offset(at, inside)]

    def _store(self, at: Sequence[k.Value], inside: k.Condition, value: k.Value) -> None:
        with k.when(inside):
            self._array[self._offset(at, True)] = k.rounded(value, self._element)

    def _atomic(self, op: str, offset: k.Value, value: k.Value) -> k.Value:
        if self._element not in (k.int32, k.uint32):
            raise k.KernelError(f"atomics on shared memory take int32, not {self.dtype}: use `kl.group_sum` instead")
        return self._array.atomic(op, offset, value)


def shared(shape: int | Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    """Memory that a workgroup shares, which starts with no set contents. By default it holds floats."""
    now, sizes = state(), tuple(shape) if isinstance(shape, list | tuple) else (shape,)
    now.require_groups("kl.shared")
    if not all(type(size) is int and size > 0 for size in sizes):
        raise k.KernelError("the sizes of `kl.shared` must be positive Python integers: pass them as keyword-only")
    element, trace = element_of(dtype) if dtype else k.holder(now.real), current()
    needed = trace.shared_bytes + math.prod(sizes) * max(element.type.bits // 8, 4)  # type: ignore[arg-type]
    if needed > trace.target.shared_memory:
        raise TooLargeError(
            f"the kernel needs {needed:,} bytes of shared memory, and this device has {trace.target.shared_memory:,}. "
            "Use smaller arrays: every device has 16,384"
        )
    return _Shared(sizes, element)  # type: ignore[arg-type]
