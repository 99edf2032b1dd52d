"""The types that kernels compute in, and the elements that buffers hold."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property


@dataclass(frozen=True, eq=False)
class Type:
    """What a value is computed as. There is one object for each type, so compare them with `is`."""

    name: str
    kind: str  # bool, int, uint, float, complex, vector or matrix
    bits: int
    part: Type | None = None  # of a complex number, a vector or a matrix
    shape: tuple[int, ...] = ()  # a vector's length; a matrix's rows, columns and role

    def __repr__(self) -> str:
        return self.name

    @cached_property
    def is_integer(self) -> bool:
        return self.kind in ("int", "uint")

    @cached_property
    def is_float(self) -> bool:
        return self.kind == "float"

    @cached_property
    def is_complex(self) -> bool:
        return self.kind == "complex"

    @cached_property
    def rank(self) -> int:
        """Where two types meet, the one of higher rank is taken."""
        return 256 * self.is_complex + self.bits

    @cached_property
    def real(self) -> Type:
        return self.part if self.part and self.is_complex else self


boolean = Type("boolean", "bool", 1)
i32, i64 = Type("i32", "int", 32), Type("i64", "int", 64)
u32, u64 = Type("u32", "uint", 32), Type("u64", "uint", 64)
f32, f64 = Type("f32", "float", 32), Type("f64", "float", 64)
c64, c128 = Type("c64", "complex", 64, f32), Type("c128", "complex", 128, f64)
f16, bf16 = Type("f16", "float", 16), Type("bf16", "float", 16)  # only in matrices: halves are computed as f32

_made: dict[tuple[Type, tuple[int, ...]], Type] = {}


def _composite(kind: str, part: Type, shape: tuple[int, ...]) -> Type:
    key = part, shape
    return _made.get(key) or _made.setdefault(key, Type(f"{part}{list(shape)}", kind, 0, part, shape))


def vector(part: Type, length: int) -> Type:
    return part if length == 1 else _composite("vector", part, (length,))


def matrix(part: Type, rows: int, columns: int, role: int) -> Type:
    return _composite("matrix", part, (rows, columns, role))


def unsigned(type_: Type) -> Type:
    return u64 if type_.bits == 64 else u32


def signed(type_: Type) -> Type:
    return i64 if type_.bits == 64 else i32


@dataclass(frozen=True, eq=False)
class Element:
    """How a number is stored. Its name is PyTorch's."""

    name: str
    size: int  # bytes
    type: Type  # what a load gives
    part: Element | None = None  # of a complex element

    def __repr__(self) -> str:
        return self.name


bool8 = Element("bool", 1, boolean)
uint8, int8 = Element("uint8", 1, i32), Element("int8", 1, i32)
uint16, int16 = Element("uint16", 2, i32), Element("int16", 2, i32)
uint32, int32 = Element("uint32", 4, u32), Element("int32", 4, i32)
uint64, int64 = Element("uint64", 8, u64), Element("int64", 8, i64)
float16, bfloat16 = Element("float16", 2, f32), Element("bfloat16", 2, f32)
float32, float64 = Element("float32", 4, f32), Element("float64", 8, f64)
complex32 = Element("complex32", 4, c64, float16)
complex64 = Element("complex64", 8, c64, float32)
complex128 = Element("complex128", 16, c128, float64)

ELEMENTS = {each.name: each for each in list(globals().values()) if isinstance(each, Element)}
_HOLDERS = {
    boolean: bool8,
    i32: int32,
    u32: uint32,
    i64: int64,
    u64: uint64,
    f32: float32,
    f64: float64,
    c64: complex64,
    c128: complex128,
}


def holder(type_: Type) -> Element:
    """The element that stores a type without loss, for scratch."""
    return _HOLDERS[type_]
