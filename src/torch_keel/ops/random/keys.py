"""From a generator to a kernel's key."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from torch_keel.bridge import ask_cpu, generators, registry, tensors
from torch_keel.bridge.planning import Planner, operation


def draw(generator: torch.Generator | None, device: torch.device) -> int:
    return generators.draw_key(generator, tensors.index_of(device))


@functools.lru_cache(1024)
def _try_on_cpu(name: str, *sketches: Any) -> None:
    args = [torch.ones(1, dtype=x, device="cpu") if isinstance(x, torch.dtype) else x for x in sketches]
    ask_cpu.on_stand_ins(registry.find(name), *args, generator=torch._C.Generator())  # type: ignore[arg-type]


def sampler(*names: str, late: Collection[str] = ()) -> Callable[[Planner], Planner]:
    """Like `planned`, for a planner that takes a late `key` in place of the generator.

    The arguments are first tried on the CPU, so that a bad dtype or parameter raises as it does there.
    """

    def decorate(planner: Planner) -> Planner:
        for name in names:
            registry.direct(name)(_keyed(name, operation(planner, f"{name}.keyed", ("key", *late))))
        return planner

    return decorate


def _keyed(name: str, run: Callable[..., Any]) -> Callable[..., Any]:
    parameters = registry.find(name)._schema.arguments  # type: ignore[union-attr]
    place = next(i for i, each in enumerate(parameters) if each.name == "generator")

    def kernel(*args: Any, generator: torch.Generator | None = None) -> Any:
        if len(args) > place:
            args, generator = args[:place], args[place]
        _try_on_cpu(name, *[x.dtype if isinstance(x, Tensor) else x for x in args])
        return run(*args, key=draw(generator, next(x for x in args if isinstance(x, Tensor)).device))

    return kernel
