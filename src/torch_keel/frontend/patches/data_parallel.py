"""``nn.DataParallel`` moves data with C++ helpers that exist only for CUDA, and hands only CUDA's autocast to replicas.

It also picks CUDA whenever there is one, though CUDA's backward pass does not work once Keel is imported. And
by default it takes every device, so that an integrated GPU would hold back a discrete one.
"""

import importlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DataParallel, comm

from torch_keel.frontend import NAME, api
from torch_keel.frontend.api.selection import index_of
from torch_keel.frontend.wrapping import around
from torch_keel.runtime import devices


def _move(tensor: Tensor, device: Any) -> Tensor:
    return tensor.to("cpu" if device in (-1, "cpu", torch.device("cpu")) else torch.device(NAME, index_of(device)))


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor  # as CUDA's do: PyTorch turns it back


def _scatter(
    tensor: Tensor, devices: Sequence[Any], chunk_sizes: Sequence[int] | None = None, dim: int = 0, streams: Any = None
) -> tuple[Tensor, ...]:
    parts = tensor.split(list(chunk_sizes), dim) if chunk_sizes else tensor.chunk(len(devices), dim)
    return tuple(_move(_real(part), device) for part, device in zip(parts, devices))


def _gather(tensors: Sequence[Tensor], dim: int = 0, destination: Any = None) -> Tensor:
    return _real(torch.cat([_move(tensor, destination) for tensor in tensors], dim))


def _broadcast_coalesced(tensors: Sequence[Tensor], devices: Sequence[Any], buffer_size: int = 0) -> list[list[Tensor]]:
    return [[_move(_real(tensor), device) for tensor in tensors] for device in devices]


def _reduce_add_coalesced(
    inputs: Sequence[Sequence[Tensor]], destination: Any = None, buffer_size: int = 0
) -> tuple[Tensor, ...]:
    return tuple(
        sum((_move(other, destination) for other in others), _move(first, destination))
        for first, *others in zip(*inputs)
    )


def _unless_cuda(name: str, replacement: Callable[..., Any]) -> None:
    @around(comm, name)
    def _(original: Callable[..., Any], tensors: Any, *args: Any, **kwargs: Any) -> Any:
        sample = tensors
        while isinstance(sample, list | tuple) and sample:
            sample = sample[0]
        theirs = isinstance(sample, Tensor) and sample.device.type == "cuda" or not api.is_available()
        return (original if theirs else replacement)(tensors, *args, **kwargs)


def install() -> None:
    for replacement in (_scatter, _gather, _broadcast_coalesced, _reduce_add_coalesced):
        _unless_cuda(replacement.__name__[1:], replacement)

    data_parallel = importlib.import_module("torch.nn.parallel.data_parallel")
    around(data_parallel, "_get_all_device_indices")(lambda original: devices.peers() or original())
    for module in (torch._utils, data_parallel):
        around(module, "_get_available_device_type")(lambda original: NAME if api.is_available() else original())

    @around(DataParallel, "parallel_apply")
    def _(original: Callable[..., Any], model: DataParallel, replicas: Sequence[Any], *args: Any) -> Any:
        if torch.is_autocast_enabled(NAME):
            replicas = [torch.autocast(NAME, torch.get_autocast_dtype(NAME))(replica) for replica in replicas]
        return original(model, replicas, *args)
