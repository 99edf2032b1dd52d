"""torchvision has autocast rules only for the devices that it lists. On CUDA its ops all compute in float32."""

from collections.abc import Callable
from types import ModuleType

import torch

from torch_keel.frontend import NAME, dispatcher
from torch_keel.frontend.import_hook import when_imported

_OPS = ("nms", "roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool", "deform_conv2d")
_HALVES = (torch.float16, torch.bfloat16)


def _in_float32(name: str) -> Callable[..., object]:
    def kernel(first: torch.Tensor, *others: object) -> object:
        widened = [x.float() if isinstance(x, torch.Tensor) and x.dtype in _HALVES else x for x in (first, *others)]
        with torch.autocast(NAME, enabled=False):
            result = dispatcher.overload(name, "torchvision")(*widened)
        if isinstance(result, tuple):
            return result[0].to(first.dtype), result[1]
        return result.to(first.dtype) if result.is_floating_point() else result

    return kernel


def _register(module: ModuleType) -> None:
    dispatcher.implement({name: _in_float32(name) for name in _OPS}, "AutocastPrivateUse1", namespace="torchvision")


def install() -> None:
    when_imported("torchvision", _register)
