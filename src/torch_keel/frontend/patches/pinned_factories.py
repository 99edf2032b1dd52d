"""A factory called with ``pin_memory=True`` asks the device's C++ hooks for an allocator, and Python cannot give one.

Wrapping the factories, or the CPU's ``empty``, would slow every CPU tensor. So the hooks get a copy of their table of
virtual functions, in which that one gives an ordinary allocator of PyTorch's. It is the one meant for phones, which
nothing else uses, so a storage that names it is a pinned one. Where the function lies in the table varies by release
and by compiler, so it is found by watching a call.
"""

import ctypes
import functools
import sys

import torch

from torch_keel.frontend import cpp

# Each function's library, and its name as Microsoft's compiler and as the others write it.
_HOOKS = (
    "torch_cpu",
    "?getPrivateUse1Hooks@detail@at@@YAAEBUPrivateUse1HooksInterface@2@XZ",
    "_ZN2at6detail19getPrivateUse1HooksEv",
)
_ALLOCATOR = (
    "c10",
    "?GetDefaultMobileCPUAllocator@c10@@YAPEAUAllocator@1@XZ",
    "_ZN3c1028GetDefaultMobileCPUAllocatorEv",
)
_STORAGE_WORDS = 10  # a C++ storage has its allocator among so many

_allocator: int | None = None


def _exported(library: str, microsoft: str, others: str) -> "ctypes._CFunctionType":
    return cpp.exported(library, microsoft if sys.platform == "win32" else others)


def made(tensor: torch.Tensor) -> bool:
    words = (ctypes.c_void_p * _STORAGE_WORDS).from_address(tensor.untyped_storage()._cdata)
    return _allocator is not None and _allocator in words[:]


def install() -> None:
    global _allocator
    try:
        get_hooks, get_allocator = _exported(*_HOOKS), _exported(*_ALLOCATOR)
    except (OSError, AttributeError):  # a build of another shape, where such factories raise PyTorch's own error
        return
    table, called, _allocator = cpp.VirtualTable(get_hooks()), list[int](), get_allocator()

    def watch(slot: int) -> int | None:
        called.append(slot)
        return _allocator

    watchers = {slot: cpp.Getter(functools.partial(watch, slot)) for slot in range(cpp.SLOTS)}
    sample = torch.empty(1, device="cpu")
    table.override(watchers)
    try:
        sample = torch._pin_memory(sample)
    finally:
        table.restore()
    if called and made(sample):
        table.override({called[-1]: get_allocator})
