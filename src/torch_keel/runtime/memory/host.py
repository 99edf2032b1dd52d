"""How much of the machine's own memory Keel may take, without swapping or meeting the system's killer."""

from __future__ import annotations

import functools
import importlib
from pathlib import Path
from types import ModuleType

_MOST_MARGIN = 2**31
# A container's limit and its use, under the two versions of control groups.
_GROUPS = [
    ("/sys/fs/cgroup", "memory.max", "anon"),
    ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss"),
]


def _container() -> tuple[int, int] | None:
    for folder, limit, used in _GROUPS:
        try:
            counts = dict(line.split() for line in Path(folder, "memory.stat").read_text().splitlines())
            return int(Path(folder, limit).read_text()), int(counts[used])
        except (OSError, ValueError, KeyError):  # no such group, or its limit is "max"
            continue
    return None


@functools.cache
def _psutil() -> ModuleType:
    """Late, to keep Keel's own import short; and once, since at exit nothing can be imported."""
    return importlib.import_module("psutil")


def spare_ram(taken: int) -> int:
    """`taken` is what Keel has reserved: the system does not count the part that nothing has touched yet."""
    ram = _psutil().virtual_memory()
    total, available = ram.total, ram.available
    if container := _container():
        total, available = min(total, container[0]), min(available, container[0] - container[1])
    return int(min(available, total - taken) - min(total // 10, _MOST_MARGIN))
