"""The device guard and hooks that PyTorch's C++ core asks of every device.

PyTorch asks the guard for its device type around most ops, from ``noexcept`` code: C++ looks up ``type_`` and then
calls it, and an exception in either step aborts the process. With an ordinary Python method there would be two:

- A hook that fails in the backward pass leaves its exception pending while C++ unwinds, and Python refuses to return
  from any call while one is. So the look-up sets it aside, for `raise_set_aside` to raise afterwards.
- A signal's handler or a trace function can raise at any bytecode. So the look-up and the call are put together from C
  callables, and run no bytecode. C++ itself runs handlers between the two, and `is_answering` makes those wait.
"""

import ctypes
import itertools
import operator
import sys
import threading
from collections import defaultdict
from collections.abc import Callable
from functools import partial

import torch

from torch_keel.frontend import cpp, requirements
from torch_keel.runtime import devices

_Exception = ctypes.c_void_p * 3  # type, value and traceback, as PyErr_Fetch hands them over
_NONE_PENDING = bytes(_Exception())
_fetch = ctypes.PYFUNCTYPE(None)(("PyErr_Fetch", ctypes.pythonapi))
_restore = ctypes.PYFUNCTYPE(None, *[ctypes.c_void_p] * 3)(("PyErr_Restore", ctypes.pythonapi))

_ANSWERED = {"type": 0, "exchangeDevice": 1, "getDevice": 2, "exchangeStream": 9}  # places in the guard's table

_set_aside: defaultdict[bytes, int] = defaultdict(threading.get_ident)  # each fetched exception, and whose it is
_answers: list[object] = []  # holds one from the look-up to the call


def _look_up_without_bytecode() -> Callable[[object], object]:
    """Each call does the following.

    PyErr_Fetch(slots)
    _set_aside[bytes(slots)]
    _answers.append(PrivateUse1)
    return _answers.pop
    """
    slots = _Exception()
    addresses = tuple(ctypes.byref(slots, i * ctypes.sizeof(ctypes.c_void_p)) for i in range(3))
    steps = zip(
        itertools.starmap(_fetch, itertools.repeat(addresses)),
        map(_set_aside.__getitem__, itertools.starmap(memoryview(slots).tobytes, itertools.repeat(()))),
        map(_answers.append, itertools.repeat(torch._C._autograd.DeviceType.PrivateUse1)),
        itertools.repeat(partial(_answers.pop)),  # pybind takes a bare built-in for its own, absent, method
    )
    return partial(next, map(operator.itemgetter(-1), steps))


def is_answering() -> bool:
    return bool(_answers)


def raise_set_aside() -> None:
    """Raises the exception that the guard took from this thread, if there is one."""
    for fetched, thread in _set_aside.copy().items():
        if thread == threading.get_ident() and fetched != _NONE_PENDING:
            del _set_aside[fetched]
            _restore(*_Exception.from_buffer_copy(fetched))


class _Guard(torch._C._acc.DeviceGuard):
    """C++ asks it for nothing but the device type."""

    type_ = property(_look_up_without_bytecode())  # type: ignore[assignment]


class _Hooks(torch._C._acc.PrivateUse1Hooks):
    """What ``torch.accelerator`` and the autograd engine ask about the device as a whole."""

    def is_available(self) -> bool:
        return devices.count() > 0

    def has_primary_context(self, device_index: int) -> bool:
        return True

    def is_built(self) -> bool:
        return True


def _answer_in_cpp(guard: _Guard) -> None:
    """Spares every slice, ``to`` and node of a backward pass some calls into Python. Asking for a stream makes one.

    These functions give the type, the device of that type with index 0, or a stream on that device which is only ever
    handed back. Each comes in a register as the type's number, except on Windows. PyTorch exports a function that
    gives that number.
    """
    number = cpp.exported("torch_cpu", "aoti_torch_device_type_privateuse1")
    cpp.VirtualTable(cpp.address_of(guard)).override(dict.fromkeys(_ANSWERED.values(), number))


def install() -> None:
    torch._C._acc.register_python_privateuseone_hook(_Hooks())
    torch._C._acc.register_python_privateuseone_device_guard(guard := _Guard())
    if sys.platform != "win32" and requirements.release() <= cpp.NEWEST_CHECKED:
        _answer_in_cpp(guard)
