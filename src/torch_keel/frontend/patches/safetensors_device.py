"""safetensors has a fixed list of device names, and refuses any other. Its files are read on the CPU, then moved."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from torch_keel.frontend import names
from torch_keel.frontend.constructors import replace_constructor
from torch_keel.frontend.import_hook import when_imported
from torch_keel.frontend.wrapping import loaded_modules, rebind


class _Moving:
    """Passes for an open file or a slice of one, and moves each tensor that comes out of it."""

    def __init__(self, inner: Any, device: torch.device) -> None:
        self._inner, self._device = inner, device

    def _move(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._move(item) for key, item in value.items()}
        return value.to(self._device) if isinstance(value, torch.Tensor) else value

    def __getattr__(self, name: str) -> Callable[..., Any]:
        method = getattr(self._inner, name)
        return lambda *args, **kwargs: self._move(method(*args, **kwargs))

    def get_slice(self, name: str) -> "_Moving":
        return _Moving(self._inner.get_slice(name), self._device)

    def __getitem__(self, index: Any) -> torch.Tensor:
        return self._move(self._inner[index])

    def __enter__(self) -> "_Moving":
        self._inner.__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        self._inner.__exit__(*exception)


def _patch(module: ModuleType) -> None:
    original = module.safe_open

    def safe_open(filename: Any, framework: str, device: Any = "cpu", **options: Any) -> Any:
        if framework not in ("pt", "torch", "pytorch") or not names.means_keel(device):
            return original(filename, framework, device, **options)
        return _Moving(original(filename, framework, "cpu", **options), names.resolve(torch.device(device)))

    rebind(original, replace_constructor(module, "safe_open", safe_open), loaded_modules())


def install() -> None:
    when_imported("safetensors", _patch)
