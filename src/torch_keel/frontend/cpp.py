"""Reaches PyTorch's C++ objects from Python: its exported functions, and an object's table of virtual functions."""

import ctypes
import sys
from pathlib import Path

import torch

NEWEST_CHECKED = (2, 16)  # the last release of PyTorch whose layouts have been tested
_BEFORE, SLOTS = 2, 48  # words of a table: its type's description, and more functions than any of these objects has
_WORD = ctypes.sizeof(ctypes.c_void_p)
_Words = ctypes.c_void_p * (_BEFORE + SLOTS)
Getter = ctypes.CFUNCTYPE(ctypes.c_void_p)


def exported(library: str, name: str) -> "ctypes._CFunctionType":
    file = {"win32": "{}.dll", "darwin": "lib{}.dylib"}.get(sys.platform, "lib{}.so").format(library)
    return Getter((name, ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / file))))


def address_of(wrapper: object) -> int:
    """A pybind object starts with a pointer to its C++ value."""
    return ctypes.c_size_t.from_address(id(wrapper) + object.__basicsize__).value


class VirtualTable:
    """The one that a C++ object has now."""

    def __init__(self, address: int) -> None:
        self._pointer = ctypes.c_size_t.from_address(address)
        self._original = self._pointer.value

    def override(self, functions: "dict[int, ctypes._CFunctionType]") -> None:
        """Gives the object a copy of the table, with other functions in some slots. The caller keeps those alive."""
        table = _Words.from_buffer_copy(_Words.from_address(self._original - _BEFORE * _WORD))
        for slot, function in functions.items():
            table[_BEFORE + slot] = ctypes.cast(function, ctypes.c_void_p)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(table))  # C++ may use it after Python has ended
        self._pointer.value = ctypes.addressof(table) + _BEFORE * _WORD

    def restore(self) -> None:
        self._pointer.value = self._original
