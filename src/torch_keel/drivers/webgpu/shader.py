"""Completes the emitter's WGSL with what depends on the launch: its bindings, and the functions that reach them."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

OWN_BINDINGS = 2  # the notes and the reports, as `lang.bindings` numbers them

_ATOMICS = {
    "add": "return atomicAdd(&{0}, value);",
    "min": "return atomicMin(&{0}, value);",
    "max": "return atomicMax(&{0}, value);",
    # The exchange may fail though the word is as expected. The caller then tries again if it is given any other.
    "exchange": "let found = atomicCompareExchangeWeak(&{0}, old, value); "
    "return select(found.old_value, ~old, !found.exchanged & (found.old_value == old));",
    **{
        f"signed_{op}": "var old = atomicLoad(&{0}); "
        f"loop {{{{ let found = atomicCompareExchangeWeak(&{{0}}, old, u32({op}(i32(old), i32(value)))); "
        "if found.exchanged {{ break; }} old = found.old_value; }} return old;"
        for op in ("min", "max")
    },
}


class Manifest(NamedTuple):
    """The first line of a kernel's code. It starts as `lang.ir.Layout` does."""

    size: int
    is_indirect: bool
    is_checked: bool
    is_switched: bool
    page_bits: int
    operands: list[tuple[int, bool]]
    tables: list[tuple[int, int, list[tuple[int, bool]]]]
    words: list[int]  # the offsets of those that the kernel reads from its record
    pushed: int  # how many of them are pushed. The rest are in the notes
    accesses: dict[str, list[str]]  # by a binding's number, or "any"
    has_partial_stores: bool  # a store to part of a vector leaves the rest alone

    @staticmethod
    def of(code: str) -> Manifest:
        return Manifest(**json.loads(code[2 : code.index("\n")]))

    @property
    def unshared(self) -> range:
        """The `sharing` of a launch in which no operands overlap, or of a switched one with a lone binding."""
        return range(1 if self.is_switched else len(self.operands))


def _words(kind: str) -> int:
    return int(kind.removeprefix("load").removeprefix("store")) // 4


def _type(words: int) -> str:
    return "u32" if words == 1 else f"vec{words}<u32>"


class _Binding:
    """An array whose items are as wide as its accesses allow, since drivers do not join narrow ones."""

    def __init__(self, name: str, kinds: Collection[str], has_partial_stores: bool = False) -> None:
        self._name, self._is_atomic = name, any(kind in _ATOMICS for kind in kinds)
        self._width = 1 if self._is_atomic else max(map(_words, kinds), default=1)
        if not (has_partial_stores or self._is_atomic):
            self._width = min([self._width, *(_words(kind) for kind in kinds if kind.startswith("store"))])

    def declaration(self, number: int, access: str = "read_write") -> str:
        item = "atomic<u32>" if self._is_atomic else _type(self._width)
        return f"@group(0) @binding({number}) var<storage, {access}> {self._name}: array<{item}>;"

    def _parts(self, words: int) -> list[tuple[str, str]]:
        """The places that an access covers, each with its components of the value."""
        name, width = self._name, self._width
        if words < width:
            item, first = f"{name}[at.x >> {width.bit_length() + 1}u]", f"((at.x >> 2u) & {width - 1}u)"
            return [(f"{item}[{first} + {i}u]", f".{'xyzw'[i]}" * (words > 1)) for i in range(words)]
        first = f"(at.x >> {words.bit_length() + 1}u) * {words // width}u"  # a compiler can see its alignment
        return [
            (f"{name}[{first} + {i // width}u]", f".{'xyzw'[i : i + width]}" * (words > width))
            for i in range(0, words, width)
        ]

    def statements(self, kind: str) -> str:
        if kind in _ATOMICS:
            return _ATOMICS[kind].format(self._parts(1)[0][0])
        parts = self._parts(_words(kind))
        if kind.startswith("store"):
            form = "atomicStore(&{}, value{});" if self._is_atomic else "{} = value{};"
            return " ".join(form.format(*part) for part in parts)
        loads = (f"atomicLoad(&{place})" if self._is_atomic else place for place, _ in parts)
        return f"return {_type(_words(kind))}({', '.join(loads)});"


def _functions(label: str, kinds: Sequence[str], bindings: Sequence[_Binding]) -> Iterator[str]:
    for kind in kinds:
        if kind in _ATOMICS:
            signature = f"{', old: u32' * (kind == 'exchange')}, value: u32) -> u32"
        else:
            signature = (") -> {}" if kind.startswith("load") else ", value: {})").format(_type(_words(kind)))
        *others, body = (binding.statements(kind) for binding in bindings)
        if others:
            cases = "".join(f"\n  case {i}u: {{ {each} }}" for i, each in enumerate(others))
            body = f"switch at.y {{{cases}\n  default: {{ {body} }}\n}}"
        yield f"fn {kind}_{label}(at: vec2<u32>{signature} {{ {body} }}"


def completed(code: str, manifest: Manifest, sharing: Sequence[int]) -> str:
    """`sharing` gives each operand a binding, counted from zero. For a switched kernel it only lists the bindings."""
    accesses = manifest.accesses
    labels = ["any" if manifest.is_switched else str(OWN_BINDINGS + i) for i in range(len(sharing))]
    kinds: list[set[str]] = [set() for _ in set(sharing)]
    for label, number in zip(labels, sharing):
        kinds[number].update(accesses.get(label, ()))
    notes, reports = _Binding("notes", ()), _Binding("reports", ())
    slabs = [_Binding(f"slab{i}", each, manifest.has_partial_stores) for i, each in enumerate(kinds)]
    reach = {"0": [notes], "1": [reports]} | {label: [slabs[i]] for label, i in zip(labels, sharing)} | {"any": slabs}
    lines = [notes.declaration(0, "read"), *(each.declaration(i) for i, each in enumerate([reports, *slabs], 1))]
    lines += [line for label, wanted in accesses.items() for line in _functions(label, wanted, reach[label])]
    return code + "\n".join(lines)
