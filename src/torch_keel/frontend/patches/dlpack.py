"""``Tensor.__dlpack_device__`` knows an added device only by its first name, so ``torch.from_dlpack`` would refuse.

PyTorch's C++ calls it an extension device. Other libraries refuse that kind, as they must: a pointer is no address.
"""

from collections.abc import Callable

import torch
from torch.utils.dlpack import DLDeviceType

from torch_keel.frontend import NAME
from torch_keel.frontend.wrapping import around


def _device(original: Callable[[torch.Tensor], tuple[int, int]], tensor: torch.Tensor) -> tuple[int, int]:
    return (DLDeviceType.kDLExtDev, tensor.device.index) if tensor.device.type == NAME else original(tensor)


def install() -> None:
    around(torch.Tensor, "__dlpack_device__")(_device)
