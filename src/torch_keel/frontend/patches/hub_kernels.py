"""When transformers loads a model, it asks the ``kernels`` package for faster layers, which raises for a device type
that it has not heard of. It has none for Keel, so the model is left as it is.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch_keel.frontend import NAME
from torch_keel.frontend.import_hook import when_imported
from torch_keel.frontend.wrapping import around


def _unless_keel(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    on_keel = str(kwargs.get("device")).partition(":")[0] == NAME
    return model if on_keel else original(model, *args, **kwargs)


def _patch(module: ModuleType) -> None:
    if hasattr(module, "_kernels_kernelize"):
        around(module, "_kernels_kernelize")(_unless_keel)


def install() -> None:
    when_imported("transformers.integrations.hub_kernels", _patch)
