"""PyTorch will not swap a CPU tensor's data for an added device's, so ``Module.to`` would make new Parameters.

That unties tied weights, and leaves an optimizer that was made earlier updating the old ones.
"""

import torch

from torch_keel.frontend import NAME, dispatcher


def _is_plain(tensor: torch.Tensor) -> bool:
    return (
        tensor.device.type in ("cpu", NAME)
        and tensor.layout == torch.strided
        and not (tensor.is_quantized or tensor.is_nested)
        and not torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)
    )


def _compatible(tensor: torch.Tensor, other: torch.Tensor) -> bool:
    return (_is_plain(tensor) and _is_plain(other)) or torch._C._dispatch_keys(tensor) == torch._C._dispatch_keys(other)


def install() -> None:
    dispatcher.implement({"_has_compatible_shallow_copy_type": _compatible}, "PrivateUse1", "AutogradPrivateUse1")
