"""Keeps the program's own Python out of the runtime while its state is changing.

CPython may run other code between any two bytecodes: a signal's handler, a finalizer that the garbage collector
calls, a debugger's trace function. Any of them may use a tensor or raise. Under `call` none of them runs on this
thread, and the stack has room to spare.
"""

from __future__ import annotations

import ctypes
import gc
import os
import sys
import threading
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any, TypeVar

T = TypeVar("T")
Lock = AbstractContextManager[Any]

_SPARE_FRAMES = 400  # enough to trace a kernel or import a module

_postponed: dict[Hashable, Callable[[], object]] = {}  # signals' handlers, which only the main thread may run


class _Interpreter:
    """The collector's threshold and the recursion limit. All threads share them, so the last to leave restores them."""

    def __init__(self) -> None:
        self._lock, self._holders = threading.Lock(), 0
        self._threshold = self._limit = 0

    def hold(self) -> None:
        with self._lock:
            if not self._holders:
                self._threshold = gc.get_threshold()[0]
                gc.set_threshold(0)  # not `disable`, which a program may well call itself meanwhile
                self._limit = self._limit or sys.getrecursionlimit()
                sys.setrecursionlimit(min(self._limit + _SPARE_FRAMES, 2**31 - 1))
            self._holders += 1

    def release(self) -> None:
        with self._lock:
            self._holders -= 1
            if self._holders:
                return
            try:
                if sys.getrecursionlimit() == self._limit + _SPARE_FRAMES:
                    sys.setrecursionlimit(self._limit)
                self._limit = 0
            except RecursionError:  # this thread has gone past the old limit, so the next to leave will restore it
                pass
            gc.set_threshold(self._threshold)

    def after_fork(self) -> None:
        self._lock = threading.Lock()
        if self._holders:
            self._holders = 1
            self.release()


_interpreter = _Interpreter()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_interpreter.after_fork)

if sys.version_info >= (3, 11):  # what CPython itself does while it runs a trace function
    # They declare no argument: converting one is a call, whose RecursionError ctypes would turn into another error.
    _thread_state = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_char))(("PyThreadState_Get", ctypes.pythonapi))
    _mute = ctypes.PYFUNCTYPE(None)(("PyThreadState_EnterTracing", ctypes.pythonapi))
    _unmute = ctypes.PYFUNCTYPE(None)(("PyThreadState_LeaveTracing", ctypes.pythonapi))
else:

    def _thread_state() -> tuple[Any, Any]:
        return sys.gettrace(), sys.getprofile()

    def _mute(state: tuple[Any, Any]) -> None:
        sys.settrace(None)
        if callable(state[1]):  # cProfile's is not, and could not be put back
            sys.setprofile(None)

    def _unmute(state: tuple[Any, Any]) -> None:
        sys.settrace(state[0])
        if callable(state[1]):
            sys.setprofile(state[1])


def _sheltered(lock: Lock, action: Callable[..., T], args: tuple[Any, ...]) -> T:
    """Signals are held back for as long as this frame is on the stack: see `covers`."""
    state = _thread_state()
    _mute(state)
    try:
        _interpreter.hold()
        try:
            with lock:
                return action(*args)
        finally:
            _interpreter.release()
    finally:
        _unmute(state)


def call(lock: Lock, action: Callable[..., T], *args: Any) -> T:
    """Runs `action(*args)` under a lock, undisturbed. Signals that came meanwhile are handled on the way out."""
    try:
        return _sheltered(lock, action, args)
    finally:
        if _postponed:
            run_postponed()


def covers(frame: FrameType | None) -> bool:
    """Whether a frame is running under `call`."""
    while frame and frame.f_code is not _sheltered.__code__:
        frame = frame.f_back
    return frame is not None


def postpone(signal: Hashable, handler: Callable[[], object]) -> None:
    _postponed[signal] = handler


def is_awaited() -> bool:
    """Whether a handler is waiting for this thread to leave. A long wait should then be cut short."""
    if not _postponed or threading.current_thread() is not threading.main_thread():
        return False
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code is not _sheltered.__code__:
        frame = frame.f_back
    return not (frame and covers(frame.f_back))  # leaving an inner call would let no handler run


def run_postponed() -> None:
    if threading.current_thread() is threading.main_thread() and not covers(sys._getframe()) and _postponed:
        try:
            _postponed.pop(next(iter(_postponed)))()
        finally:
            run_postponed()
