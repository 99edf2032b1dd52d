"""To choose a format, printing looks at a tensor's magnitudes in float64, which some devices lack. The CPU has it."""

from collections.abc import Callable

import torch

from torch_keel.frontend import NAME
from torch_keel.frontend.wrapping import around


def _on_the_cpu(original: Callable[..., None], formatter: object, tensor: torch.Tensor) -> None:
    original(formatter, tensor.detach().cpu() if tensor.device.type == NAME else tensor)


def install() -> None:
    around(torch._tensor_str._Formatter, "__init__")(_on_the_cpu)
