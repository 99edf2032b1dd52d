"""Arrays in a workgroup's shared memory, or in an invocation's own."""

from __future__ import annotations

from torch_keel.lang import ir
from torch_keel.lang.buffers import join, split
from torch_keel.lang.scalars import cast, where
from torch_keel.lang.target import KernelError, UnsupportedError
from torch_keel.lang.trace import current
from torch_keel.lang.types import Type, boolean, f64, u32, vector
from torch_keel.lang.values import Complex, Number, Numbers, Size, Value, as_type, emit


class Array:
    """`length` values, not initialised. With a `width` of 2 or 4, `load` and `store` move that many at once."""

    def __init__(self, space: str, type_: Type, length: int, width: int) -> None:
        self.type, self.length, self.width = type_, length, width
        if type_.is_complex:
            self._parts = [Array(space, type_.real, length, width) for _ in range(2)]
            return
        trace = current()
        if type_ is f64 and "float64" not in trace.target.features:
            raise UnsupportedError("this device has no float64")
        self._held = u32 if type_ is boolean else type_
        self.declared = ir.Array(space, vector(self._held, width), -(-length // width))
        trace.function.arrays.append(self.declared)
        if space == "shared":
            trace.shared_bytes += self.declared.length * width * self._held.bits // 8
            if trace.shared_bytes > trace.target.shared_memory:
                raise KernelError(f"{trace.shared_bytes} bytes of shared memory, of {trace.target.shared_memory}")

    def _place(self, index: Size, count: int) -> list[Value]:
        trace, index = current(), cast(index, u32)
        if trace.lowering.checked:
            inside = (index <= self.length - count) & (index % count == 0)
            trace.stray.value |= ~inside
            index = where(inside, index, 0)
        if self.width == 1:
            return [index]
        item = index >> (self.width.bit_length() - 1)
        return [item] if count == self.width else [item, index & (self.width - 1)]

    def load(self, index: Size, count: int) -> list[Value]:
        """`count` neighbours. If that is a multiple of the width, so must the index be."""
        if self.type.is_complex:
            return [Complex(*pair) for pair in zip(*(part.load(index, count) for part in self._parts), strict=True)]
        step = self.width if count % self.width == 0 else 1
        type_ = vector(self._held, step)
        reads = [
            emit("read", type_, *self._place(index + i, step), detail=self.declared) for i in range(0, count, step)
        ]
        return [cast(part, self.type) for each in reads for part in split(each)]

    def store(self, index: Size, values: Numbers) -> None:
        if self.type.is_complex:
            pairs = [cast(z, self.type) for z in values]
            self._parts[0].store(index, [z.real for z in pairs])
            self._parts[1].store(index, [z.imag for z in pairs])
            return
        held = [cast(as_type(x, self.type), self._held) for x in values]
        step = self.width if len(values) % self.width == 0 else 1
        for i in range(0, len(values), step):
            emit("write", None, join(held[i : i + step]), *self._place(index + i, step), detail=self.declared)

    def __getitem__(self, index: Size) -> Value:
        return self.load(index, 1)[0]

    def __setitem__(self, index: Size, value: Number) -> None:
        self.store(index, [value])

    def atomic(self, op: str, index: Size, value: Number) -> Value:
        """Atomic "add", "min" or "max" on 32-bit integers in shared memory; gives the old value."""
        if not self.type.is_integer or self.type.bits != 32 or self.declared.space != "shared":
            raise KernelError("atomics on arrays are for 32-bit integers in shared memory")
        place = self._place(index, 1)
        return emit("shared_atomic", self.type, as_type(value, self.type), *place, detail=(self.declared, op))


def shared(type_: Type, length: int, width: int = 1) -> Array:
    """An array that the whole workgroup sees. Put a `barrier` between one invocation's write and another's read."""
    return Array("shared", type_, length, width)


def private(type_: Type, length: int) -> Array:
    """For indices that are not known while tracing. Otherwise a list of `var` stays in registers."""
    return Array("private", type_, length, 1)
