"""The rewrite for devices that cannot load or store one byte or two: it goes through the word that holds them.

Memory comes in aligned blocks of many words, so that word is always there. Runs of four bytes or more are whole words
already, and are left alone.
"""

from __future__ import annotations

from collections.abc import Callable

from torch_keel.lang.control import Var, break_if, forever
from torch_keel.lang.ir import Node
from torch_keel.lang.rewriting import rewrite
from torch_keel.lang.scalars import cast
from torch_keel.lang.trace import current
from torch_keel.lang.types import u32
from torch_keel.lang.values import Value, emit


def use_whole_words() -> None:
    """Rewrites the accesses, in the kernel that has just been given addresses, whose size the device lacks."""
    lacking = {size for size in (1, 2) if f"storage{8 * size}" not in current().target.features}
    if lacking:
        rewrite({"load_at": _load, "store_at": _store}, lambda node: node.detail in lacking)


def _place(address: Value) -> tuple[Value, Value]:
    """The address of the word, and the number of its bits that come before the element."""
    return address & ~3, (cast(address, u32) & 3) << 3


def _ones(node: Node) -> int:
    return (1 << 8 * node.detail) - 1


def _load(node: Node, address: Value) -> Value:
    word, shift = _place(address)
    return (emit("load_at", u32, word, detail=4) >> shift) & _ones(node)


def _store(node: Node, address: Value, value: Value) -> None:
    word, shift = _place(address)
    mask, bits = _ones(node) << shift, (value & _ones(node)) << shift
    replace_word(word, lambda old: (old & ~mask) | bits)


def replace_word(address: Value, change: Callable[[Value], Value]) -> Value:
    """Gives the old word. Other invocations may be changing it too, so this tries until none has come between."""
    expected = Var(emit("load_at", u32, address, detail=4))
    with forever():
        old = expected.value
        found = emit("exchange_at", u32, address, old, change(old))
        break_if(found == old)
        expected.value = found
    return expected.value
