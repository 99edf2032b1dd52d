"""Bounds the plans that are kept, dropping a few at a time and sparing those that are in use."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

MOST_WEIGHT = 100_000


class _Kept(NamedTuple):
    """`runs` counts its uses, and `seen` is what that gave when it was last looked at."""

    weight: int
    runs: Callable[[], int]
    forget: Callable[[], object]
    seen: int


class Retention:
    """The clock algorithm: the oldest goes, unless it has run since its last turn, which sends it round again."""

    def __init__(self) -> None:
        self._kept: deque[_Kept] = deque()
        self._weight = 0

    def add(self, weight: int, runs: Callable[[], int], forget: Callable[[], object]) -> None:
        for _ in range(2 * len(self._kept)):
            if self._weight + weight <= MOST_WEIGHT or not self._kept:
                break
            oldest = self._kept.popleft()
            if (now := oldest.runs()) > oldest.seen:
                self._kept.append(oldest._replace(seen=now))
            else:
                self._weight -= oldest.weight
                oldest.forget()
        self._kept.append(_Kept(weight, runs, forget, 1))  # the run that it was made for does not count
        self._weight += weight

    def clear(self) -> None:
        self._kept.clear()
        self._weight = 0
