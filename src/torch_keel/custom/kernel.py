"""What `torch.keel.kernel` makes of a function."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torch_keel.custom import library, listing, tracing
from torch_keel.custom.authored import Authored
from torch_keel.custom.launching import Launcher

_MOST_VARIANTS = 32
_KINDS = library.NUMBERS | {type(None): type(None)}


class Kernel(Authored):
    """Call it with the function's arguments and a `grid`."""

    def __init__(
        self,
        function: Callable[..., object],
        group_size: int | Sequence[int] | None,
        tune: Mapping[str, Sequence[Any]],
        check_bounds: bool,
    ) -> None:
        super().__init__(function, "kernel")
        self._checked = bool(check_bounds)
        self._group_sizes = tuple(group_size) if isinstance(group_size, list | tuple) else (group_size,)
        sizes = () if group_size is None else self._group_sizes or (0,)
        if not all(type(size) is int and size > 0 and not size & (size - 1) for size in sizes):
            raise ValueError(f"{self._name}: group_size must be a power of two, or several, not {group_size!r}")
        parameters = inspect.signature(function).parameters
        self._options = {name for name, each in parameters.items() if each.kind is each.KEYWORD_ONLY}
        if "grid" in self._options:
            raise TypeError(f"{self._name}: `grid` is the launch's own argument. Give the option another name")
        self._require_options(tune)
        if not all(isinstance(values, list | tuple | range) and values for values in tune.values()):
            raise ValueError(f"{self._name}: `tune` takes a list of values for each option, not {tune!r}")
        self._tune = {name: tuple(values) for name, values in tune.items()}
        if (count := len(list(itertools.product(self._group_sizes, *self._tune.values())))) > _MOST_VARIANTS:
            raise ValueError(f"{self._name}: there are {count} combinations to tune, and the most is {_MOST_VARIANTS}")
        self._launcher = functools.lru_cache(256, typed=True)(self._new_launcher)

    def __call__(self, *args: Any, grid: int | Sequence[int], **options: Any) -> None:
        if is_dynamo_compiling():
            return launch_in_graph(self._key, *args, grid=grid, **options)
        self._launcher_for(args, options).launch(args, (grid,) if type(grid) is int else _axes(grid))

    def source(self, *args: Any, grid: int | Sequence[int], **options: Any) -> str:
        """The code that this launch would run, for a person to read."""
        return listing.of(self._launcher_for(args, options).planned(args, _axes(grid)))

    def _launcher_for(self, args: Sequence[object], options: Mapping[str, Any]) -> Launcher:
        self._outside.require_unchanged()
        try:
            return self._launcher(*map(type, args), **options)
        except TypeError:
            for name in (name for name, value in options.items() if not isinstance(value, Hashable)):
                raise TypeError(f"{self._name}: the option `{name}` must be hashable, as a tuple is") from None
            raise

    def _require_options(self, given: Mapping[str, Any]) -> None:
        for name in given.keys() - self._options:
            raise TypeError(
                f"{self._name}: `{name}` is not one of its options, which are the parameters after `*`. "
                "Pass tensors and numbers by position"
            )

    def _new_launcher(self, /, *kinds: type, **options: Any) -> Launcher:
        self._require_options(options)
        for name, value in options.items():
            if isinstance(value, Tensor):
                raise TypeError(f"{self._name}: the option `{name}` is a tensor. Put that parameter before the `*`")
        for place, kind in enumerate(kinds):
            if kind not in _KINDS and not issubclass(kind, Tensor):
                raise TypeError(
                    f"{self._name}: argument {place} is a {kind.__name__}, and not a tensor, a Python number or None. "
                    "Convert it; or if it is a constant, make it an option, by putting its parameter after `*`"
                )
        choices = self._tune | {name: (value,) for name, value in options.items()}
        bodies = [
            tracing.Body(self._function, tuple(zip(choices, map(type, values), values)), size, self._checked)
            for size, *values in itertools.product(self._group_sizes, *choices.values())
        ]
        return Launcher(bodies, [_KINDS.get(kind, kind) for kind in kinds])


def launch_in_graph(key: str, /, *args: Any, grid: Any, **options: Any) -> None:
    """Dynamo puts this call into its graph. AOTAutograd then runs it on fake tensors, and records its ops."""
    constants = {name: _constant(value) for name, value in options.items()}
    library.recall(key)._launcher_for(args, constants).launch(args, _axes(grid))


def _axes(grid: Any) -> Sequence[int]:
    return grid if isinstance(grid, (tuple, list)) else (grid,)


def _constant(x: Any) -> Any:
    if isinstance(x, list | tuple):
        return tuple(map(_constant, x))
    return library.NUMBERS[type(x)](x) if isinstance(x, torch.SymInt | torch.SymFloat | torch.SymBool) else x
