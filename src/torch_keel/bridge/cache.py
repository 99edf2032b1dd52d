"""Finds one op's plan for a key: among those it has, from a template, or by building it."""

from __future__ import annotations

import math
import time
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

from torch_keel.bridge import keys
from torch_keel.bridge.allowance import Allowance
from torch_keel.bridge.building import Request, build
from torch_keel.bridge.checks import may_vary
from torch_keel.bridge.finisher import Entry, Key
from torch_keel.bridge.retention import Retention
from torch_keel.bridge.templates import Family
from torch_keel.runtime import shelter
from torch_keel.runtime.device import Device
from torch_keel.runtime.launch.routine import Routine

_MOST_FROM_TEMPLATES = 256  # of one op's entries. Such an entry is quickly made again
_MOST_SIGHTINGS = 2 * _MOST_FROM_TEMPLATES

_caches: weakref.WeakSet[Cache] = weakref.WeakSet()
_retention = Retention()
_allowance = Allowance()


class Cache:
    """`again` takes a call's arguments, and starts it over."""

    def __init__(self, again: Callable[..., Any]) -> None:
        self.entries: dict[Key, Entry] = {}
        self._again = again
        self._families: dict[Key, Family] = {}
        self._cheap: list[Key] = []  # the keys of entries that came from templates, oldest first
        self._sightings: set[int] = set()  # the hashes of recent keys that templates served
        _caches.add(self)

    def from_template(self, key: Key, kin: Key) -> Entry | None:
        """`kin` is the key's family."""
        family = self._families.get(kin)
        if not (family and (found := family.find(key))):
            return None
        template, sizes = found
        entry: Entry = template.finish, sizes
        is_new = self._is_new(key)
        if not template.has_run():
            return self._keep_cheap(key, self._once_compiled(key, family, template.routine, entry))
        # Many keys never come again. Kept, they would grow old, and bring on the garbage collector's full passes.
        return entry if is_new else self._keep_cheap(key, entry)

    def _is_new(self, key: Key) -> bool:
        if (sighting := hash(key)) in self._sightings:
            return False
        if len(self._sightings) >= _MOST_SIGHTINGS:
            self._sightings.clear()
        self._sightings.add(sighting)
        _allowance.note_new_sizes()
        return True

    def _keep_cheap(self, key: Key, entry: Entry) -> Entry:
        if len(self._cheap) >= _MOST_FROM_TEMPLATES:
            self._drop_cheap(_MOST_FROM_TEMPLATES // 8)
        self._cheap.append(key := keys.to_keep(key))
        self.entries[key] = entry
        return entry

    def _drop_cheap(self, count: int | None = None) -> None:
        oldest, self._cheap[:count] = self._cheap[:count], []
        for key in oldest:
            self.entries.pop(key, None)

    def plan(self, key: Key, request: Request) -> Entry:
        key, family = keys.to_keep(key), None
        if not keys.is_captured(key) and keys.can_be_symbolic(key):
            kin = keys.family_of(key)
            new = Family(request.device, _retention, partial(self._families.pop, kin, None))
            family = self._families.setdefault(kin, new)
        within = math.inf if _allowance.is_ragged else 2  # or one layer of a model would be left with another's kernels
        near = family.nearly(key, within=within) if family and _may_substitute(request.device) else None
        if near and not _allowance.permits(key):
            _allowance.note_new_sizes()
            return self._keep_cheap(key, (partial(self._until_there_is_time, key, near), ()))
        started = time.monotonic()
        # In the shelter the garbage collector waits, and so never walks the many objects that planning uses and drops.
        entry = shelter.call(nullcontext(), self._build, key, request, family)
        if near:
            _allowance.spend(time.monotonic() - started)
        return entry

    def _build(self, key: Key, request: Request, family: Family | None) -> Entry:
        built = build(request, keys.is_captured(key))
        template = family and family.learn(key, request, built)
        # The template does the same, so the plan is kept only if the tuner is to watch it, or it can be replayed.
        is_needed = built.plan.choices or built.plan.indirect
        if family and template and not is_needed and isinstance(sizes := template.sizes(key, True), tuple):
            return self._keep_cheap(key, self._once_compiled(key, family, template.routine, (template.finish, sizes)))
        _retention.add(built.weight, partial(getattr, built.routine, "runs"), partial(self.entries.pop, key, None))
        request.device.tuner.watch(built.plan, built.routine, may_vary, partial(self._choice_changed, key))
        entry: Entry = built.finish, ()
        self.entries[key] = entry = self._once_compiled(key, family, built.routine, entry) if family else entry
        return entry

    def _choice_changed(self, key: Key) -> None:
        self.entries.pop(key, None)
        self._drop_cheap()  # templates look their choices up, but their entries have not

    def _until_there_is_time(self, key: Key, near: Entry, *call: Any) -> Any:
        if may_vary() and not _allowance.permits(key):
            return _run(near, call)
        self.entries.pop(key, None)
        return self._again(*call[:2])

    def _once_compiled(self, key: Key, family: Family, routine: Routine, best: Entry) -> Entry:
        """The entry; or if its kernels must compile, one that meanwhile runs a plan that was made for other sizes."""
        device = family.device
        if not _may_substitute(device) or all(each.handle is not None for each in routine.pipelines):
            return best
        if not (other := family.nearly(key)):
            return best

        def finish(*call: Any) -> Any:
            if not may_vary() or device.is_ready(routine):
                self.entries[key] = best
                return _run(best, call)
            return _run(other, call)

        return finish, ()

    def clear(self) -> None:
        for table in (self.entries, self._families, self._cheap, self._sightings):
            table.clear()


def _run(entry: Entry, call: tuple[Any, ...]) -> Any:
    """Takes the arguments of another entry's finisher."""
    args, kwargs, storages, offsets, numbers, _ = call
    return entry[0](args, kwargs, storages, offsets, numbers, entry[1])


def _may_substitute(device: Device) -> bool:
    return may_vary() and not device.limits.target.emulated


def forget_plans() -> None:
    for cache in list(_caches):
        cache.clear()
    _retention.clear()
