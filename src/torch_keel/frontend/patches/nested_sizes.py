"""Autograd asks for a nested tensor's sizes from ``noexcept`` code, where Keel's refusal of nested tensors would abort.

So that question is answered: the sizes are on the CPU in any case. A list of Keel's tensors is refused before it is
nested. PyTorch nests CPU tensors onto the device without asking Keel, so the result is refused at its first use.
"""

import functools

import torch

from torch_keel.frontend import dispatcher, fallback


def install() -> None:
    keys = torch._C.DispatchKeySet(torch._C.DispatchKey.NestedTensorCPU)
    sizes = torch.library.get_kernel("aten::_nested_tensor_size", "NestedTensorCPU")
    dispatcher.implement({"_nested_tensor_size": functools.partial(sizes.call_boxed, keys)}, "NestedTensorPrivateUse1")
    nest = "_nested_tensor_from_tensor_list"
    dispatcher.implement({nest: functools.partial(_nest, dispatcher.overload(nest))}, "PrivateUse1")


def _nest(op: torch._ops.OpOverload, parts: list[torch.Tensor], *options: object) -> torch.Tensor:
    if not any(isinstance(each, torch.device) and each.type == "cpu" for each in options):
        fallback.refuse_layout(op)
    return op([part.cpu() for part in parts], *options)  # type: ignore[no-any-return]
