"""Decides which variant a plan gets now, and when there is time to look for a better one.

A plan starts with the variant that the rules put first, so that a first step is short. Choices that the program goes on
using are timed later, when it has just waited for a result and the GPU is idle.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

from torch_keel.drivers.adapter import Adapter
from torch_keel.lang import symbols
from torch_keel.plans import stalls
from torch_keel.plans.plan import Build, Choice, Plan, Ranking, V, classes_of
from torch_keel.plans.programs import Programs
from torch_keel.runtime.connection import Connection
from torch_keel.runtime.gate import Gate
from torch_keel.runtime.launch.pipelines import Pipelines
from torch_keel.runtime.launch.routine import Routine
from torch_keel.runtime.memory.allocator import NoRoomError
from torch_keel.runtime.storage.leases import MOST_BYTES
from torch_keel.runtime.tuning.choices import Choices
from torch_keel.runtime.tuning.contest import Contest
from torch_keel.settings import settings

_LOOK_EVERY = 0.05  # seconds
_SHARE, _MOST_AT_A_TIME = 0.03, 0.03  # of the time, and seconds in one go, for a program that is under way
_MOST_IN_A_BURST = 4.0  # seconds
_WORTH_TUNING = 0.01  # seconds of GPU time so far, outside a burst
_MOST_WAITING = 512  # contests
_UNTRIED = -1  # a class of sizes has no contest yet: it must be planned with real sizes, which makes one


class Tuner:
    """A plan's advisor: see `plans.plan.Advisor`."""

    def __init__(self, gate: Gate, pipelines: Pipelines, programs: Programs, adapter: Adapter) -> None:
        self._gate, self._pipelines, self._programs, self._choices = gate, pipelines, programs, Choices(adapter)
        self._waiting: dict[str, Contest[Any]] = {}
        self._lock = threading.Lock()
        self._looked, self._credit = time.monotonic(), 0.0
        self._stalls_spent = self._debt = self._borrowed = 0.0
        self._has_new_sizes = False  # since the last look

    def require_room(self, name: str, nbytes: int) -> None:
        def check(connection: Connection) -> None:
            if nbytes > min(MOST_BYTES, connection.allocator.budget("device") + connection.allocator.budget("host")):
                raise NoRoomError(nbytes)

        self._gate.bypass(name, check)

    # Choosing

    def choose(self, plan: Plan, kind: object, sizes: Sequence[int], rank: Ranking[V], build: Build[V]) -> V:
        name, classes = repr(symbols.pinned(kind)), classes_of([*map(symbols.peek, sizes)])
        key, variants = f"{name} {classes}", rank(classes)
        if not settings.autotune or plan.target.emulated:
            chosen = variants[0]
        elif plan.is_symbolic or not self._is_open(key, variants):
            chosen = self._choices.among(key, variants)
        elif plan.is_final:
            chosen = self._decide_now(Contest(key, plan, variants, build))
        else:
            plan.choices.append(self._waiting.get(key) or Contest(key, plan, variants, build))
            chosen = variants[0]
        return self._guarded(plan, name, sizes, rank, chosen) if plan.is_symbolic else chosen

    def _is_open(self, key: str, variants: Sequence[object]) -> bool:
        return len(variants) > 1 and key not in self._choices.known and not self._choices.is_full

    def _guarded(self, plan: Plan, name: str, sizes: Sequence[int], rank: Ranking[V], chosen: V) -> V:
        """Has a symbolic plan look the choice up for each call's sizes. It is for those that get the same kernels."""
        way, tunes = _way(chosen), not plan.target.emulated
        ways = {way: 0}
        found: dict[tuple[int, ...], tuple[str, tuple[int, int]]] = {}  # a class's key, its way's number, its amount
        seen = None

        def look_up(*given: int) -> tuple[int, int]:
            nonlocal seen
            self._has_new_sizes = True
            if seen != (now := (self._choices.changes, settings.autotune)) or len(found) > 4096:
                seen = now
                found.clear()
            if (known := found.get(classes := classes_of(given))) is None:
                key, variants = f"{name} {classes}", rank(classes)
                best = self._choices.among(key, variants) if tunes and settings.autotune else variants[0]
                answer = ways.setdefault(_way(best), len(ways)), best.amount if isinstance(best, Choice) else 0
                known = found[classes] = key, answer
                if tunes and settings.autotune and self._is_open(key, variants) and key not in self._waiting:
                    return _UNTRIED, answer[1]
            if contest := self._waiting.get(known[0]):
                contest.lookups += 1
            return known[1]

        look_up(*map(symbols.peek, sizes))
        answer = symbols.through(look_up, *sizes)
        number, amount = (symbols.through(itemgetter(i), answer) for i in range(2))
        with symbols.preference():
            symbols.note(number == 0)
        return chosen._replace(amount=amount) if isinstance(chosen, Choice) else chosen

    # Improving

    def watch(self, plan: Plan, routine: Routine, may_change: Callable[[], bool], forget: Callable[[], None]) -> None:
        """Notes that a routine was made from a plan. `forget` must drop it, if a choice in it changes."""
        for contest in plan.choices:
            assert isinstance(contest, Contest)
            contest.forgetters.append(forget)
            contest.routine, contest.may_change = contest.routine or routine, may_change
            self._waiting[contest.key] = contest
        while len(self._waiting) > _MOST_WAITING:
            self._waiting.pop(next(iter(self._waiting)), None)

    def after_wait(self) -> None:
        if self._waiting and time.monotonic() > self._looked + _LOOK_EVERY and not self._lock.locked():
            with self._lock:
                self._look()

    def _look(self) -> None:
        now, contests = time.monotonic(), list(self._waiting.values())
        self._credit = min(self._credit + _SHARE * (now - self._looked), _MOST_AT_A_TIME)
        again = []
        for contest in contests:
            if (uses := contest.uses) > contest.uses_seen:
                again += [contest] * bool(contest.times_seen)
                contest.uses_seen, contest.times_seen = uses, contest.times_seen + 1
        if settings.autotune and all(each.may_change() for each in contests):
            # A program that repeats all its work has shapes that will stay, and is at its start if it has just waited
            # for kernels. It gets as long again, so that it soon runs at its best.
            waited = self._programs.seconds + self._pipelines.seconds - self._stalls_spent
            if (
                waited > 0.25
                and not self._has_new_sizes
                and sum(each.seconds for each in again) >= 0.9 * sum(each.seconds for each in contests) > 0
            ):
                self._work(again, now + min(waited, _MOST_IN_A_BURST), wait=True)
                stalls.note(time.monotonic() - now)
                self._stalls_spent = self._programs.seconds + self._pipelines.seconds
            elif self._credit > 0:
                due = [each for each in contests if each.times_seen > 1 and each.seconds > _WORTH_TUNING]
                self._work(due, now + self._credit, wait=False)
                self._credit -= time.monotonic() - now
        self._looked, self._has_new_sizes = time.monotonic(), False

    def _work(self, contests: list[Contest[Any]], deadline: float, wait: bool) -> None:
        contests = sorted(contests, key=lambda each: -each.seconds)
        # With time to wait, all are planned first, so that their kernels compile side by side.
        halfway = (time.monotonic() + deadline) / 2
        for contest in contests if wait else ():
            while contest.stage == "planning" and time.monotonic() < halfway and self._advance(contest, wait):
                pass
        for contest in contests:
            while contest.key in self._waiting and time.monotonic() < deadline:
                if not self._advance(contest, wait) or (contest.stage == "compiling" and not wait):
                    break

    def _advance(self, contest: Contest[Any], wait: bool) -> bool:
        if contest.advance(self._gate, self._pipelines, wait):
            return True
        self._waiting.pop(contest.key, None)
        if contest.winner is not None:
            self._choices.settle(contest.key, contest.winner)
            if contest.winner is not contest.variants[0]:
                for forget in contest.forgetters:
                    forget()
        return False

    def _decide_now(self, contest: Contest[V]) -> V:
        """For a plan that will not be built again. Such tuning takes a bounded share of the time too."""
        started, contest = time.monotonic(), self._waiting.get(contest.key, contest)
        self._debt = max(0.0, self._debt - (started - self._borrowed) * _MOST_IN_A_BURST / 60)
        while self._debt < _MOST_IN_A_BURST and self._advance(contest, wait=True):
            pass
        self._borrowed = time.monotonic()
        self._debt += self._borrowed - started
        return self._choices.among(contest.key, contest.variants)

    def finish(self) -> None:
        self._waiting.clear()
        self._choices.save()


def _way(variant: object) -> object:
    return variant.way if isinstance(variant, Choice) else variant
