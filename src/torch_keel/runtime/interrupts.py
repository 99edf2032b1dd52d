"""Holds back Ctrl-C, and other signals whose handlers may raise, while the runtime's state is changing."""

from __future__ import annotations

import signal
import sys
import threading
from types import FrameType
from typing import Any

locks: list[Any] = []  # the runtime is busy on a thread that owns one of these
pending: dict[int, Any] = {}  # by signal, the handler that is owed a call
_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGALRM") if hasattr(signal, name)]


class _Handler:
    def __init__(self, previous: Any) -> None:
        self.previous = previous

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if any(lock._is_owned() for lock in locks):
            pending[number] = self.previous
        else:
            self.previous(number, frame)


def install() -> None:
    """Chains to the current handler. Call it often: a notebook sets its own for each cell."""
    if threading.current_thread() is threading.main_thread():
        for number in _SIGNALS:
            handler = signal.getsignal(number)
            if callable(handler) and not isinstance(handler, _Handler):
                signal.signal(number, _Handler(handler))


def deliver() -> None:
    """Call where an exception leaves the runtime whole."""
    if pending and threading.current_thread() is threading.main_thread():
        number, handler = pending.popitem()
        handler(number, sys._getframe(1))
