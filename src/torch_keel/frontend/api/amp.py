"""``torch.keel.amp``: mixed precision, spelled as in ``torch.cuda.amp``."""

from functools import partial
from typing import Any

import torch

from torch_keel.frontend import NAME


class autocast(torch.amp.autocast):
    """``torch.autocast("keel")``."""

    def __init__(self, enabled: bool = True, dtype: torch.dtype = torch.float16, cache_enabled: bool = True) -> None:
        super().__init__(NAME, dtype, enabled, cache_enabled)


class GradScaler(torch.amp.GradScaler):
    """``torch.amp.GradScaler("keel")``."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(NAME, *args, **kwargs)


custom_fwd = partial(torch.amp.custom_fwd, device_type=NAME)
custom_bwd = partial(torch.amp.custom_bwd, device_type=NAME)


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def is_bf16_supported(including_emulation: bool = True) -> bool:
    """True on every device: bfloat16 is stored in 16 bits and computed in float32."""
    return True
