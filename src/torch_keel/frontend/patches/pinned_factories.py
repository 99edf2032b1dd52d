"""A factory called with ``pin_memory=True`` asks the device's C++ hooks for an allocator, and Python cannot give one.

Wrapping the factories, or the CPU's ``empty``, would slow every CPU tensor. So the hooks get a copy of their table of
virtual functions, in which that one gives an ordinary allocator of PyTorch's. It is the one meant for phones, which
nothing else uses, so a storage that names it is a pinned one. Where the function lies in the table varies by release
and by compiler, so it is found by watching a call.
"""

import ctypes
import functools
import sys
from pathlib import Path

import torch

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
_BEFORE, _SLOTS = 2, 32  # words of a table: its type's description, and more functions than the hooks have
_STORAGE_WORDS = 10  # a C++ storage has its allocator among so many
_WORD = ctypes.sizeof(ctypes.c_void_p)
_Getter = ctypes.CFUNCTYPE(ctypes.c_void_p)
_Table = ctypes.c_void_p * (_BEFORE + _SLOTS)

_allocator: int | None = None


def _exported(library: str, microsoft: str, others: str) -> "ctypes._CFunctionType":
    file = {"win32": "{}.dll", "darwin": "lib{}.dylib"}.get(sys.platform, "lib{}.so").format(library)
    loaded = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / file))
    return _Getter((microsoft if sys.platform == "win32" else others, loaded))


def made(tensor: torch.Tensor) -> bool:
    words = (ctypes.c_void_p * _STORAGE_WORDS).from_address(tensor.untyped_storage()._cdata)
    return _allocator is not None and _allocator in words[:]


def install() -> None:
    global _allocator
    try:
        get_hooks, get_allocator = _exported(*_HOOKS), _exported(*_ALLOCATOR)
    except (OSError, AttributeError):  # a build of another shape, where such factories raise PyTorch's own error
        return
    pointer, called = ctypes.c_void_p.from_address(get_hooks()), list[int]()
    original, _allocator = pointer.value or 0, get_allocator()
    table = _Table.from_buffer_copy(_Table.from_address(original - _BEFORE * _WORD))

    def watch(slot: int) -> int | None:
        called.append(slot)
        return _allocator

    watchers = [_Getter(functools.partial(watch, slot)) for slot in range(_SLOTS)]
    watched = _Table(*table[:_BEFORE], *(ctypes.cast(each, ctypes.c_void_p) for each in watchers))
    sample = torch.empty(1, device="cpu")
    pointer.value = ctypes.addressof(watched) + _BEFORE * _WORD
    try:
        sample = torch._pin_memory(sample)
    finally:
        pointer.value = original
    if called and made(sample):
        table[_BEFORE + called[-1]] = ctypes.cast(get_allocator, ctypes.c_void_p)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(table))  # C++ may use it after Python has ended
        pointer.value = ctypes.addressof(table) + _BEFORE * _WORD
