"""Each device's random state. It is a CPU generator, from which a random op draws the key for its counters."""

from __future__ import annotations

import torch

from torch_keel.bridge import capturing

_generators: dict[int, torch.Generator] = {}
_seed: int | None = None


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
    if observer := capturing.observer(index):
        return observer.draw_key(generator)
    drawn = torch.empty((), dtype=torch.int64, device="cpu")
    return int(drawn.random_(generator=generator or default_generator(index)))


def draw_keys(count: int, generator: torch.Generator) -> list[int]:
    """What so many random ops would draw."""
    return torch.empty(count, dtype=torch.int64, device="cpu").random_(generator=generator).tolist()
