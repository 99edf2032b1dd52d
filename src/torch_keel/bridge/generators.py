"""Each device's random state. It is a CPU generator, from which a random op draws the key for its counters."""

from __future__ import annotations

import threading
from collections.abc import Callable

import torch

_generators: dict[int, torch.Generator] = {}
_seed: int | None = None


class _Thread(threading.local):
    stand_in: Callable[[torch.Generator | None, int], int] | None = None  # gives the keys while a graph is captured


thread = _Thread()


def default_generator(index: int) -> torch.Generator:
    if index not in _generators:
        made = torch._C.Generator()
        made.seed() if _seed is None else made.manual_seed(_seed)
        _generators.setdefault(index, made)
    return _generators[index]


def seed_all(seed: int) -> None:
    global _seed
    for generator in list(_generators.values()):
        generator.manual_seed(seed)
    _seed = seed


def draw_key(generator: torch.Generator | None, index: int) -> int:
    """The key for one random op, from the given generator or the device's own."""
    if thread.stand_in:
        return thread.stand_in(generator, index)
    drawn = torch.empty((), dtype=torch.int64, device="cpu")
    return int(drawn.random_(generator=generator or default_generator(index)))


def draw_keys(count: int, index: int) -> list[int]:
    """What so many random ops would draw from the device's own generator."""
    return torch.empty(count, dtype=torch.int64, device="cpu").random_(generator=default_generator(index)).tolist()
