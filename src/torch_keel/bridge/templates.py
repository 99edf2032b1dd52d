"""Plans that serve a range of sizes, and how a key finds the one that serves it."""

from __future__ import annotations

import logging
import math
import struct
from collections.abc import Callable
from typing import Any

from torch_keel.bridge import keys
from torch_keel.bridge.building import Built, Request, build_symbolic, described
from torch_keel.bridge.finisher import Entry, Key
from torch_keel.bridge.retention import Retention
from torch_keel.lang.size_code import GUARDS, SizesOf
from torch_keel.runtime.device import Device
from torch_keel.runtime.errors import DeviceLostError

_log = logging.getLogger("torch_keel.templates")
_FIRST_PLANS = 1  # of real sizes, before a family is taken to have sizes that change
_FREE_TEMPLATES = 8  # that may go unused. Past them, more are made only as earlier ones prove useful
_MOST_TEMPLATES = 1024


class Template:
    """`sizes` takes a key. It gives the values that the routine needs, or the code of the first guard that fails."""

    __slots__ = ("_has_run", "example", "finish", "is_used", "routine", "sizes")

    def __init__(self, built: Built, sizes: SizesOf, example: Key) -> None:
        self.routine, self.finish, self.sizes = built.routine, built.finish, sizes
        self.example = tuple(keys.sizes_in(example))  # the sizes that it was made for
        self.is_used = self._has_run = False

    def has_run(self) -> bool:
        self._has_run = self._has_run or all(each.has_run for each in self.routine.pipelines)
        return self._has_run


Found = tuple[Template, tuple[Any, ...]]
Node = tuple[Template, dict[int, Any]]  # and by the code of a failed guard, the node to try next


class Family:
    """The templates of calls that differ in their sizes alone, as a decision tree.

    Each template tests all its own guards, so the tree decides only how soon the right one is found.
    """

    def __init__(self, device: Device, retention: Retention, forget: Callable[[], object]) -> None:
        self.device, self._retention, self._forget = device, retention, forget
        self._templates: list[Template] = []
        self._root: dict[int, Node] = {}
        self._misses = self._wasted = self._used = 0

    def find(self, key: Key) -> Found | None:
        exits, code, vacancy = self._root, 0, None
        while True:
            if (node := exits.get(code)) is None:
                vacancy = vacancy or (exits, code)
                if (node := exits.get(code % GUARDS)) is None:  # where another value for the same guard has gone
                    return self._search(key, *vacancy)
            template, exits = node
            if type(sizes := _tried(template.sizes, key)) is tuple:
                return self._used_for(template, sizes)
            code = sizes

    def _search(self, key: Key, exits: dict[int, Node], code: int) -> Found | None:
        """Two keys that one template serves may have failed different guards on their way to it."""
        for template in reversed(self._templates):
            if type(sizes := _tried(template.sizes, key)) is tuple:
                exits.setdefault(code % GUARDS, exits.setdefault(code, (template, {})))
                return self._used_for(template, sizes)
        return None

    def _used_for(self, template: Template, sizes: tuple[Any, ...]) -> Found:
        if not template.is_used:
            template.is_used, self._used, self._wasted = True, self._used + 1, self._wasted - 1
        return template, sizes

    def nearly(self, key: Key, within: float = math.inf) -> Entry | None:
        """An entry that is right for the key though not the best, and whose kernels have run.

        It is from the template that was made for the nearest sizes, if those are all within a factor of the key's.
        """
        mine, best = keys.sizes_in(key), None
        for template in self._templates:
            if type(sizes := _tried(template.sizes, key, False)) is tuple and template.has_run():
                ratios = [max(a, b) / min(a, b) for a, b in zip(mine, template.example) if a != b and min(a, b) > 0]
                if max(ratios, default=1) <= within:
                    within, best = max(ratios, default=1), (template.finish, sizes)
        return best

    def learn(self, key: Key, request: Request, real: Built) -> Template | None:
        """Takes a call that had to be planned, and makes a template from it if that is likely to pay."""
        self._misses += 1
        is_thrifty = self._wasted >= _FREE_TEMPLATES + 2 * self._used and self._misses % 16
        if self._misses <= _FIRST_PLANS or is_thrifty or len(self._templates) >= _MOST_TEMPLATES:
            return None
        if any(type(_tried(each.sizes, key)) is tuple for each in self._templates):
            return None  # it was planned for the tuner's sake
        self._wasted += 1
        if not (traced := trace(key, request, real)):
            return None
        self._templates.append(template := Template(*traced, key))
        self._retention.add(real.weight + 16, self._runs, self._forget)
        return template

    def _runs(self) -> int:
        return sum(each.routine.runs for each in self._templates)


def _tried(sizes: SizesOf, key: Key, with_preferences: bool = True) -> Any:
    try:
        return sizes(key, with_preferences)
    except (
        ArithmeticError,
        ValueError,
        IndexError,
        RuntimeError,
        struct.error,
    ):  # the planner will say what is wrong with such sizes
        return GUARDS - 1


def trace(key: Key, request: Request, real: Built) -> tuple[Built, SizesOf] | None:
    """None unless, for this call, it does exactly what the plan of real sizes does."""
    try:
        built, function = build_symbolic(request, key)
        sizes = function(key, True)
        if isinstance(sizes, tuple) and described(built, sizes) == described(real):
            return built, function
        _log.debug("%s: its plan differs on symbols", request.label)
    except DeviceLostError:
        raise
    except Exception as error:  # it did not raise for the real sizes, so a symbol has reached code that cannot take one
        _log.debug("%s: its planner cannot take symbols: %r", request.label, error, exc_info=True)
    return None
