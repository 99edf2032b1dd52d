"""The device guard and hooks that PyTorch's C++ core asks of every device.

C++ calls the guard's ``type_()`` from ``noexcept`` code, so any exception in it aborts the process. Two would arise
in an ordinary Python method: the exception of a failed backward hook, which is still pending when the autograd engine
unwinds, and ``KeyboardInterrupt``, which can land on any bytecode. So ``type_`` is put together from C iterators and
runs no bytecode. It sets a pending exception aside, and `raise_set_aside` raises it once the engine has returned.
"""

import ctypes
import itertools
import operator
import threading
from collections.abc import Callable
from functools import partial

import torch

from torch_keel.runtime import devices

_Exception = ctypes.c_void_p * 3  # type, value and traceback, as PyErr_Fetch hands them over
_NONE_PENDING = bytes(_Exception())
_fetch = ctypes.PYFUNCTYPE(None)(("PyErr_Fetch", ctypes.pythonapi))
_restore = ctypes.PYFUNCTYPE(None, *[ctypes.c_void_p] * 3)(("PyErr_Restore", ctypes.pythonapi))

_set_aside: dict[bytes, int] = {}  # each fetched exception, and the thread that it belongs to


def _type_without_bytecode() -> Callable[[], object]:
    """Each call does: ``PyErr_Fetch(slots); _set_aside[bytes(slots)] = get_ident(); return PrivateUse1``."""
    slots = _Exception()
    addresses = [ctypes.byref(slots, i * ctypes.sizeof(ctypes.c_void_p)) for i in range(3)]
    fetches = iter(partial(_fetch, *addresses), 0)
    notes = map(_set_aside.__setitem__, iter(memoryview(slots).tobytes, None), iter(threading.get_ident, None))
    answers = itertools.repeat(torch._C._autograd.DeviceType.PrivateUse1)
    return map(operator.itemgetter(2), zip(fetches, notes, answers)).__next__


def raise_set_aside() -> None:
    """Raises the exception that the guard took from this thread, if there is one."""
    for fetched, thread in _set_aside.copy().items():
        if thread == threading.get_ident() and fetched != _NONE_PENDING:
            del _set_aside[fetched]
            _restore(*_Exception.from_buffer_copy(fetched))


class _Guard(torch._C._acc.DeviceGuard):
    type_ = staticmethod(_type_without_bytecode())  # type: ignore[assignment]


class _Hooks(torch._C._acc.PrivateUse1Hooks):
    def is_available(self) -> bool:
        return devices.count() > 0

    def has_primary_context(self, device_index: int) -> bool:
        return True

    def is_built(self) -> bool:
        return True


def install() -> None:
    torch._C._acc.register_python_privateuseone_hook(_Hooks())
    torch._C._acc.register_python_privateuseone_device_guard(_Guard())
