"""Runs the checks that a device has not had, and remembers the results by device and driver."""

from __future__ import annotations

import contextlib
import hashlib
import importlib
import json
import os
import platform
from collections.abc import Iterator
from dataclasses import replace

from torch_keel.drivers.adapter import Adapter
from torch_keel.drivers.errors import DriverError, DriverLostError, DriverMemoryError
from torch_keel.drivers.interface import Backend, Driver
from torch_keel.drivers.limits import Limits
from torch_keel.runtime import disk_cache
from torch_keel.runtime.trust.bench import Bench
from torch_keel.runtime.trust.checks import CHECKS

_EDITION = 1  # goes up when a check changes
_PASSED = ""
_TRIES = 2  # another program may have caused the first loss of the device
# It can fail because the machine is busy, so a failure is not kept. The stream watches it from then on as well.
_CLOCK = "timestamps"


def _file(adapter: Adapter) -> str:
    setting = (_EDITION, platform.release(), sorted(adapter.features), adapter.subgroup_size, adapter.matrix_shapes)
    return f"checks-{adapter.cache_key}-{hashlib.sha256(repr(setting).encode()).hexdigest()[:8]}.json"


class Verdicts:
    """By feature: nothing if it passed, or else what went wrong. While a check runs, the file has the process's id."""

    def __init__(self, adapter: Adapter, limits: Limits, backend: Backend, afresh: bool = False) -> None:
        self._adapter, self._backend, self._file = adapter, backend, _file(adapter)
        self._limits = replace(limits, checked=False, always_wide=False)
        self._known: dict[str, str | int] = {} if afresh else json.loads(disk_cache.read(self._file) or "{}")
        self._driver: Driver | None = None
        self._bench: Bench | None = None

    def failures(self) -> dict[str, str]:
        """If the device cannot be opened there are none, and the error is left for its first use to raise."""
        failures, left = {}, self._adapter
        with contextlib.suppress(DriverError), contextlib.closing(self):
            for feature in CHECKS:
                if feature in left.features and (problem := self._verdict(feature)):
                    failures[feature], left = problem, left.without([feature], problem)
        return failures

    def _verdict(self, feature: str) -> str:
        known = self._known.get(feature)
        if isinstance(known, str):
            return known
        if known is not None and feature != _CLOCK and not importlib.import_module("psutil").pid_exists(known):
            verdict = "an earlier process ended in the middle of this check"
        else:
            verdict = self._check(feature)
        if verdict == _PASSED or feature != _CLOCK:
            self._known[feature] = verdict
        self._save()
        return verdict

    def _check(self, feature: str) -> str:
        for _ in range(_TRIES):
            if self._bench is None:
                self._driver = self._backend.open(self._adapter, b"")
                self._bench = Bench(self._driver, self._limits, self._backend)
            try:
                with self._marked(feature):
                    return CHECKS[feature](self._bench) or _PASSED
            except DriverMemoryError:
                raise
            except DriverLostError as error:
                problem = f"the device was lost ({error})"
                self.close()
            except DriverError as error:
                return str(error)
        return problem

    @contextlib.contextmanager
    def _marked(self, feature: str) -> Iterator[None]:
        """If the driver crashes the process, the next one finds the mark."""
        self._known[feature] = os.getpid()
        self._save()
        try:
            yield
        finally:
            del self._known[feature]
            self._save()

    def _save(self) -> None:
        disk_cache.write(self._file, json.dumps(self._known).encode())

    def close(self) -> None:
        driver, self._driver, self._bench = self._driver, None, None
        if driver:
            driver.close()
