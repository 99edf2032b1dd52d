"""transformers compiles `generate`'s steps when the cache is static, but only on the devices that it lists."""

from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

from torch_keel.frontend import NAME
from torch_keel.frontend.import_hook import when_imported
from torch_keel.frontend.wrapping import around

_QUESTION = "_valid_auto_compile_criteria"


class _OnAListedDevice:
    """Stands for a model while its other conditions are tested."""

    device = SimpleNamespace(type="cuda")

    def __init__(self, model: object) -> None:
        self._model = model
        if type(getattr(model, "hf_quantizer", None)).__name__ == "Bnb4BitHfQuantizer":
            self.hf_quantizer = None  # transformers says that it cannot be compiled, but Keel's ops for it can

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)


def _may_compile(original: Callable[..., bool], model: Any, *args: Any, **kwargs: Any) -> bool:
    return original(_OnAListedDevice(model) if model.device.type == NAME else model, *args, **kwargs)


def _patch(module: ModuleType) -> None:
    if hasattr(module.GenerationMixin, _QUESTION):
        around(module.GenerationMixin, _QUESTION)(_may_compile)


def install() -> None:
    when_imported("transformers.generation.utils", _patch)
