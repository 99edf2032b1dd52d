"""What both kinds of a user's kernel have in common."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable

from torch_keel.custom import library, tracing
from torch_keel.custom.outside import Outside


class Authored:
    """Stands in the place of the author's function, and is named, copied and pickled as a function is."""

    __qualname__: str

    def __init__(self, function: Callable[..., object], maker: str) -> None:
        if not inspect.isfunction(function):
            raise TypeError(f"torch.keel.{maker} takes a Python function, not {function!r}. Name its other arguments")
        functools.update_wrapper(self, function)  # type: ignore[arg-type]  # each subclass is callable
        self._function, self._name = function, tracing.name_of(function)
        self._key, self._outside = library.remember(self), Outside(self._name, function)

    def __deepcopy__(self, memo: object) -> Authored:
        return self

    def __reduce__(self) -> str:
        return self.__qualname__

    def __repr__(self) -> str:
        return f"<Keel kernel {self.__qualname__}>"
