"""A SPIR-V module under construction: ids, types, constants and sections."""

from __future__ import annotations

import struct
from typing import Any

from torch_keel.lang.spirv import numbers
from torch_keel.lang.spirv.numbers import CAPABILITIES, OPCODES
from torch_keel.lang.types import Type, bf16, boolean, u32

_SECTIONS = ("capabilities", "extensions", "header", "modes", "decorations", "globals", "start", "locals", "code")
_MAGIC, _VERSION_1_5 = 0x07230203, 0x00010500


def string(text: str) -> list[int]:
    data = text.encode() + b"\0"
    data += b"\0" * (-len(data) % 4)
    return list(struct.unpack(f"<{len(data) // 4}I", data))


class Module:
    """Gathers instructions by section, and declares each type, constant and capability once."""

    def __init__(self) -> None:
        self._sections: dict[str, list[int]] = {name: [] for name in _SECTIONS}
        self._declared: dict[object, int] = {}
        self._last_id = 0

    def new_id(self) -> int:
        self._last_id += 1
        return self._last_id

    def put(self, section: str, name: str, *operands: int) -> None:
        self._sections[section] += (((len(operands) + 1) << 16) | OPCODES[name], *operands)

    def code(self, name: str, type_id: int, *operands: int) -> int:
        """An instruction with a result."""
        result = self.new_id()
        self.put("code", name, type_id, result, *operands)
        return result

    def require(self, capability: str, extension: str | None = None) -> None:
        if capability not in self._declared:
            self._declared[capability] = 0
            self.put("capabilities", "Capability", CAPABILITIES[capability])
            if extension:
                self.put("extensions", "Extension", *string(extension))

    def declare(self, name: str, *operands: int) -> int:
        """A type, made once."""
        key = (name, *operands)
        if key not in self._declared:
            self._declared[key] = self.new_id()
            self.put("globals", name, self._declared[key], *operands)
        return self._declared[key]

    def type(self, type_: Type) -> int:
        if type_ not in self._declared:
            self._declared[type_] = self._new_type(type_)
        return self._declared[type_]

    def _new_type(self, type_: Type) -> int:
        if type_ is boolean:
            return self.declare("TypeBool")
        if type_.is_integer:
            return self.declare("TypeInt", type_.bits, int(type_.kind == "int"))
        if type_ is bf16:
            self.require("BFloat16TypeKHR", "SPV_KHR_bfloat16")
            self.require("BFloat16CooperativeMatrixKHR")
            return self.declare("TypeFloat", 16, 0)
        if type_.is_float:
            if type_.bits != 32:
                self.require(f"Float{type_.bits}")
            return self.declare("TypeFloat", type_.bits)
        assert type_.part
        if type_.kind == "vector":
            return self.declare("TypeVector", self.type(type_.part), *type_.shape)
        shape = (self.constant(n) for n in (numbers.SUBGROUP_SCOPE, *type_.shape))
        return self.declare("TypeCooperativeMatrixKHR", self.type(type_.part), *shape)

    def block_of(self, member: int) -> int:
        """A structure of one member, to which an address may point."""
        key = ("block", member)
        if key not in self._declared:
            block = self._declared[key] = self.new_id()
            self.put("globals", "TypeStruct", block, member)
            self.put("decorations", "Decorate", block, numbers.BLOCK)
            self.put("decorations", "MemberDecorate", block, 0, numbers.OFFSET, 0)
        return self._declared[key]

    def pointer(self, storage: int, type_id: int) -> int:
        return self.declare("TypePointer", storage, type_id)

    def constant(self, value: Any, type_: Type = u32) -> int:
        if type_ is boolean:
            name, words = "ConstantTrue" if value else "ConstantFalse", ()
        else:
            size = type_.bits // 8
            floating = type_.is_float and struct.pack("<f" if size == 4 else "<d", value)
            data = floating or (value % (1 << type_.bits)).to_bytes(size, "little")
            name, words = "Constant", struct.unpack(f"<{size // 4}I", data)
        key = (name, type_, words)
        if key not in self._declared:
            type_id, self._declared[key] = self.type(type_), self.new_id()
            self.put("globals", name, type_id, self._declared[key], *words)
        return self._declared[key]

    def variable(self, storage: int, type_id: int) -> int:
        pointer, result = self.pointer(storage, type_id), self.new_id()
        self.put("locals" if storage == numbers.FUNCTION else "globals", "Variable", pointer, result, storage)
        return result

    def to_bytes(self) -> bytes:
        words = [_MAGIC, _VERSION_1_5, 0, self._last_id + 1, 0]
        for section in self._sections.values():
            words += section
        return struct.pack(f"{len(words)}I", *words)
