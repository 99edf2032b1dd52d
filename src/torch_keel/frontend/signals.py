"""Python runs a signal's handler between any two bytecodes, and an op on Keel is made of bytecodes.

So every handler is wrapped, to wait while the runtime's state is changing or the device guard is half way through its
answer, and to see PyTorch as it is outside an op. ``signal.getsignal`` still gives the program its own handlers.
"""

import _signal  # type: ignore[import-not-found]
import ctypes
import signal
import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from types import FrameType
from typing import Any

import torch

from torch_keel.frontend import guard
from torch_keel.frontend.wrapping import around
from torch_keel.runtime import shelter

_Key: Any = torch._C.DispatchKey
_add_pending_call = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.py_object)(
    ("Py_AddPendingCall", ctypes.pythonapi)
)


class _Soon:
    """Has the main thread call a function at its next bytecode, where it may raise.

    CPython takes only a C function for that. ``PyObject_IsTrue`` is one that calls ours, and passes its exception on.
    """

    def __init__(self, function: Callable[[], None]) -> None:
        self._function = function

    def schedule(self) -> None:
        _add_pending_call(ctypes.cast(ctypes.pythonapi.PyObject_IsTrue, ctypes.c_void_p), self)

    def __bool__(self) -> bool:
        self._function()
        return False


def _as_outside_an_op(handler: Callable[..., object], number: int, frame: FrameType | None) -> None:
    """Inside an op, PyTorch has turned off autograd, version counts and tensor subclasses."""
    keys = [_Key.Python, _Key.PythonTLSSnapshot]
    if not torch.is_inference_mode_enabled():
        keys += [_Key.AutogradFunctionality, _Key.AutogradOther, _Key.AutogradNestedTensor, _Key.ADInplaceOrView]
    with ExitStack() as stack:
        stack.enter_context(torch._C._EnableTorchFunction())  # type: ignore[attr-defined]
        for key in keys:
            stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))  # type: ignore[attr-defined]
        handler(number, frame)


class _Handler:
    """Takes the place of one of the program's handlers."""

    def __init__(self, original: Callable[..., object]) -> None:
        self.original = original

    def __call__(self, number: int, frame: FrameType | None) -> None:
        shelter.postpone(number, partial(_as_outside_an_op, self.original, number, frame))
        _run_if_safe()


def _run_if_safe() -> None:
    if guard.is_answering():
        _after_the_guard.schedule()
    else:
        shelter.run_postponed()


def _wrapped(handler: Any) -> Any:
    return _Handler(handler) if callable(handler) and not isinstance(handler, _Handler) else handler


def _unwrapped(handler: Any) -> Any:
    return handler.original if isinstance(handler, _Handler) else handler


def _wrap_those_there_are() -> None:
    for number in signal.valid_signals():
        if callable(handler := signal.getsignal(number)):
            signal.signal(number, handler)


_after_the_guard, _on_the_main_thread = _Soon(_run_if_safe), _Soon(_wrap_those_there_are)


def install() -> None:
    # `signal` looks these up at each call, so this also reaches code that has imported its functions by name.
    around(_signal, "signal")(lambda original, number, handler: _unwrapped(original(number, _wrapped(handler))))
    around(_signal, "getsignal")(lambda original, number: _unwrapped(original(number)))
    if threading.current_thread() is threading.main_thread():
        _wrap_those_there_are()
    else:
        _on_the_main_thread.schedule()  # no other thread may set a handler
