"""Runs a function once a module has been imported. ``keel run`` loads this file alone, before PyTorch."""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _Loader:
    """Wraps a module's real loader, to learn when the module has finished running."""

    def __init__(self, loader: Any, done: Callable[[ModuleType], None]) -> None:
        self._loader, self._done = loader, done

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._done(module)


class _Finder:
    """Sits first in ``sys.meta_path``. It lets the other finders find one module, then gives that a `_Loader`."""

    def __init__(self, name: str, callback: Callable[[ModuleType], None]) -> None:
        self._name, self._callback = name, callback
        self._dormant = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._name or self._dormant:
            return None
        self._dormant = True  # the search below would come back here
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._dormant = False
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader, self._done)  # type: ignore[assignment]
        return spec

    def _done(self, module: ModuleType) -> None:
        self._dormant = True  # not removed: another thread may be walking sys.meta_path
        self._callback(module)


def when_imported(name: str, callback: Callable[[ModuleType], None]) -> None:
    if name in sys.modules:
        callback(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Finder(name, callback))
