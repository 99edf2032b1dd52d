"""Lets a view of a Keel tensor be made without a call into Python, which is three quarters of its cost.

The CPU's kernels for `view`, `as_strided` and their kin check bounds and change metadata, so they serve any device. But
Python can register only a function that calls them. In the dispatcher's table, a kernel is an object, a boxed function
and two plain functions. A Python kernel leaves those two null, and C++ prefers them when they are set. So the CPU's are
copied there: they use no object, and nothing owns them.

The Python kernel stays registered. It runs on a release of PyTorch whose table has not been checked, and whenever
PyTorch writes the entry again.
"""

import ctypes
from collections.abc import Iterable

import torch

from torch_keel.frontend import cpp, dispatcher, requirements

_WORDS = 512  # from the start of an op's record. That ends inside its table, and past the entries for dense tensors
_PLAIN_FUNCTIONS = (2, 3)  # among an entry's words


def _words_of(op: torch._ops.OpOverload) -> "ctypes.Array[ctypes.c_size_t]":
    """An op's handle starts with a pointer to its record."""
    handle = cpp.address_of(op._handle)
    return (ctypes.c_size_t * _WORDS).from_address(ctypes.c_size_t.from_address(handle).value)


def _entries(*keys: str) -> list[int]:
    """The word at which each key's entry starts: the first that changes when a kernel is registered for the key."""
    library = torch.library.Library("keel_probe", "DEF")
    dispatcher.libraries.append(library)
    library.define("probe(Tensor x) -> Tensor")
    words, found = _words_of(dispatcher.overload("probe", "keel_probe")), []
    for key in keys:
        before = words[:]
        library.impl("probe", lambda x: x, key)
        found.append(next(place for place in range(_WORDS) if words[place] != before[place]))
    return found


def install(names: Iterable[str]) -> None:
    if requirements.release() > cpp.NEWEST_CHECKED:
        return
    cpu, ours = _entries("CPU", "PrivateUse1")
    for name in names:
        words = _words_of(dispatcher.overload(name))
        is_pytorchs_own = "RegisterCPU" in repr(torch.library.get_kernel(f"aten::{name}", "CPU"))
        if is_pytorchs_own and not any(words[ours + place] for place in _PLAIN_FUNCTIONS):
            for place in _PLAIN_FUNCTIONS:
                words[ours + place] = words[cpu + place]
