"""Files that may vanish or be damaged at any time: a bad one reads as empty, and a failed write is skipped."""

from __future__ import annotations

import contextlib
import hashlib
import os
import tempfile

from torch_keel.settings import settings

_LARGEST = 256 * 2**20  # a cache past this starts afresh


def read(name: str) -> bytes:
    try:
        stored = (settings.cache_dir / name).read_bytes()
    except OSError:
        return b""
    # Drivers have crashed on damaged pipeline caches, so nothing unverified reaches one.
    digest, data = stored[:32], stored[32:]
    return data if hashlib.sha256(data).digest() == digest else b""


def write(name: str, data: bytes) -> None:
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
