"""``GradScaler`` takes the reciprocal of its scale in float64, which some devices lack. There, float32 has to do."""

from collections.abc import Callable
from typing import Any

import torch

from torch_keel.frontend import NAME
from torch_keel.frontend.wrapping import around
from torch_keel.runtime import devices


def _unscale(original: Callable[..., None], scaler: Any, *args: Any, **kwargs: Any) -> None:
    scale = getattr(scaler, "_scale", None)
    if scale is None or scale.device.type != NAME or "float64" in devices.get(scale.device.index).adapter.features:
        return original(scaler, *args, **kwargs)
    scale.double = scale.float
    try:
        original(scaler, *args, **kwargs)
    finally:
        del scale.double


def install() -> None:
    around(torch.amp.GradScaler, "unscale_")(_unscale)
