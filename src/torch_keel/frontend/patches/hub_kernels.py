"""The ``kernels`` package, which transformers uses, downloads compiled layers from a hub. It has none for Keel.

It raises for a device type that it has not heard of, and would fetch NVIDIA's binaries for ``"cuda"``. So a model on
Keel keeps its plain layers, and where ``"cuda"`` means Keel, a request for CUDA binaries finds none.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from torch_keel.frontend import NAME, names
from torch_keel.frontend.import_hook import when_imported
from torch_keel.frontend.wrapping import around, loaded_modules


def _kernelize(original: Callable[..., Any], model: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
    devices = [kwargs.get("device"), *(parameter.device for parameter in model.parameters())]
    return model if NAME in map(names.resolve_type, devices) else original(model, *args, **kwargs)


def _asks_for_cuda(backend: str | None) -> bool:
    """Unless it is told, the package goes by the build of PyTorch, and not by the machine."""
    is_for_gpu = bool(torch.version.cuda or torch.version.hip) if backend is None else backend in ("cuda", "rocm")
    return is_for_gpu and "cuda" in names.TYPES


def _fetch(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if _asks_for_cuda(kwargs.get("backend")):
        # The package raises this type when a kernel has no build for the machine, so its callers expect it.
        raise FileNotFoundError("A hub's CUDA kernels cannot run on Keel. Use the model's plain PyTorch layers.")
    return original(*args, **kwargs)


def _has_kernel(original: Callable[..., bool], *args: Any, **kwargs: Any) -> bool:
    return not _asks_for_cuda(kwargs.get("backend")) and original(*args, **kwargs)


_WRAPPERS: dict[str, Callable[..., Any]] = {
    "kernelize": _kernelize,
    "has_kernel": _has_kernel,
    **dict.fromkeys(("get_kernel", "get_locked_kernel", "install_kernel", "load_kernel"), _fetch),
}


def _patch(kernels: ModuleType) -> None:
    if "LayerRepository" not in vars(kernels):  # a program may have a module of its own by this name
        return
    for name in _WRAPPERS.keys() & vars(kernels).keys():
        around(kernels, name, also_in=loaded_modules())(_WRAPPERS[name])


def install() -> None:
    when_imported("kernels", _patch)
