"""The device guard and hooks that PyTorch's C++ core asks of every device.

C++ looks up the guard's ``type_`` and calls it from ``noexcept`` code, so any exception there aborts the process. Two
would arise with an ordinary Python method:

- The exception of a failed backward hook is still pending when the autograd engine unwinds. The look-up sets it aside,
  and `raise_set_aside` raises it once the engine has returned.
- ``KeyboardInterrupt`` can land on any bytecode, and between the look-up and the call. So both are put together from C
  callables, and Ctrl-C is held back in between.
"""

import ctypes
import itertools
import operator
import threading
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace

import torch

from torch_keel.runtime import devices, interrupts

_Exception = ctypes.c_void_p * 3  # type, value and traceback, as PyErr_Fetch hands them over
_NONE_PENDING = bytes(_Exception())
_fetch = ctypes.PYFUNCTYPE(None)(("PyErr_Fetch", ctypes.pythonapi))
_restore = ctypes.PYFUNCTYPE(None, *[ctypes.c_void_p] * 3)(("PyErr_Restore", ctypes.pythonapi))

_set_aside: dict[bytes, int] = {}  # each fetched exception, and the thread that it belongs to
_answers: list[object] = []  # holds one from the look-up to the call


def _look_up_without_bytecode() -> Callable[[object], object]:
    """Each call does the following.

    PyErr_Fetch(slots)
    _set_aside[bytes(slots)] = get_ident()
    _answers.append(PrivateUse1)
    return _answers.pop
    """
    slots = _Exception()
    addresses = [ctypes.byref(slots, i * ctypes.sizeof(ctypes.c_void_p)) for i in range(3)]
    steps = zip(
        iter(partial(_fetch, *addresses), 0),
        map(_set_aside.__setitem__, iter(memoryview(slots).tobytes, None), iter(threading.get_ident, None)),
        map(_answers.append, itertools.repeat(torch._C._autograd.DeviceType.PrivateUse1)),
        itertools.repeat(partial(_answers.pop)),  # pybind takes a bare built-in for its own, absent, method
    )
    return partial(next, map(operator.itemgetter(-1), steps))


def raise_set_aside() -> None:
    """Raises the exception that the guard took from this thread, if there is one."""
    for fetched, thread in _set_aside.copy().items():
        if thread == threading.get_ident() and fetched != _NONE_PENDING:
            del _set_aside[fetched]
            _restore(*_Exception.from_buffer_copy(fetched))


class _Guard(torch._C._acc.DeviceGuard):
    type_ = property(_look_up_without_bytecode())  # type: ignore[assignment]


class _Hooks(torch._C._acc.PrivateUse1Hooks):
    def is_available(self) -> bool:
        return devices.count() > 0

    def has_primary_context(self, device_index: int) -> bool:
        return True

    def is_built(self) -> bool:
        return True


def install() -> None:
    interrupts.locks.append(SimpleNamespace(_is_owned=lambda: bool(_answers)))
    torch._C._acc.register_python_privateuseone_hook(_Hooks())
    torch._C._acc.register_python_privateuseone_device_guard(_Guard())
