"""Files that may vanish or be damaged at any time: a bad one reads as empty, and a failed write is skipped."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import sys
import tempfile
import threading
from collections.abc import Callable

from torch_keel.settings import settings

MOST_BYTES = 2**30  # in all. The files that have gone longest unread make way
_LARGEST = MOST_BYTES // 4  # a file past this starts afresh
_SAVE_AFTER = 3.0  # seconds
_OURS = re.compile(r"\.?(kernel|pipelines|choices)-[0-9a-z]")  # the folder may be one that holds other things
_until_trim = 0  # bytes


def read(name: str) -> bytes:
    path = settings.cache_dir / name
    try:
        stored = path.read_bytes()
    except OSError:
        return b""
    with contextlib.suppress(OSError):
        path.touch()
    # Drivers have crashed on damaged pipeline caches, so nothing unverified reaches one.
    digest, data = stored[:32], stored[32:]
    return data if hashlib.sha256(data).digest() == digest else b""


def write(name: str, data: bytes) -> None:
    global _until_trim
    data = data if len(data) <= _LARGEST else b""
    with contextlib.suppress(OSError):
        settings.cache_dir.mkdir(parents=True, exist_ok=True)
        handle, path = tempfile.mkstemp(dir=settings.cache_dir, prefix=f".{name}.")
        try:
            with os.fdopen(handle, "wb") as file:
                file.write(hashlib.sha256(data).digest() + data)
            os.replace(path, settings.cache_dir / name)  # so that another process sees the old file or the new
        except OSError:
            os.unlink(path)
        _until_trim -= len(data)
        if _until_trim < 0:
            _until_trim = MOST_BYTES // 16
            _trim()


def _trim() -> None:
    found = [(each.stat(), each.path) for each in os.scandir(settings.cache_dir) if _OURS.match(each.name)]
    total = 0
    for status, path in sorted(found, key=lambda pair: -pair[0].st_mtime_ns):
        total += max(status.st_size, 4096)
        if total > MOST_BYTES:
            os.unlink(path)


class Saver:
    """Writes a file on another thread, a little after it has changed, so that a program that is killed keeps it."""

    def __init__(self, name: str) -> None:
        self._name, self._lock = name, threading.Lock()
        self._contents: Callable[[], bytes] | None = None

    def soon(self, contents: Callable[[], bytes]) -> None:
        is_due, self._contents = self._contents is not None, contents
        if not is_due and not sys.is_finalizing():  # starting a thread would then wait for ever
            timer = threading.Timer(_SAVE_AFTER, self.now)
            timer.daemon = True
            with contextlib.suppress(RuntimeError):  # no thread starts at exit, when `now` is called anyway
                timer.start()

    def now(self) -> None:
        with self._lock:
            contents, self._contents = self._contents, None
            if contents and (data := contents()):
                write(self._name, data)

    def cancel(self) -> None:
        """Once this returns, the function that `soon` was given is not running, and will not be called."""
        with self._lock:
            self._contents = None
