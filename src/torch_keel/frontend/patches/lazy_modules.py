"""A lazy module's parameters raise when asked for their shape, and the Python kernel that moves them has to ask.

Kernels run with subclasses' ``__torch_function__`` off. There, the parameter gives its true shape, which is empty.
"""

import torch
from torch.nn.parameter import UninitializedTensorMixin  # type: ignore[attr-defined]


def install() -> None:
    refuse = vars(UninitializedTensorMixin)["shape"].fget

    def shape(tensor: torch.Tensor) -> torch.Size:
        return refuse(tensor) if torch._C._is_torch_function_enabled() else tensor.size()

    UninitializedTensorMixin.shape = property(shape)  # type: ignore[assignment]
