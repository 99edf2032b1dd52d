"""Reads a call's arguments by the op's schema."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

_WIDEST = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}
# CUDA takes these from the CPU too.
_MAY_BE_ON_CPU = {"indices", "lengths", "input_lengths", "target_lengths", "batch_sizes"}


def by_name(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return {argument.name: value for argument, value in zip(op._schema.arguments, args)} | dict(kwargs)


def as_tensor(number: complex) -> Tensor:
    """Where a caller passes a number for a tensor, a kernel gets the number. This is the CPU tensor that C++ saw."""
    is_unsigned = type(number) is int and number >= 2**63
    return torch.tensor(number, dtype=torch.uint64 if is_unsigned else _WIDEST[type(number)], device="cpu")


def tensors_in(value: object) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


def device_of_tensors(name: str, values: Mapping[str, Any]) -> torch.device | None:
    """Raises if they are on several. Those that any device takes from the CPU do not count."""
    found = {
        tensor.device: None
        for key, value in values.items()
        for tensor in tensors_in(value)
        if not (tensor.is_cpu and (tensor.dim() == 0 or key in _MAY_BE_ON_CPU))
    }
    if len(found) > 1:
        first, second, *_ = found
        raise RuntimeError(
            f"{name}: Expected all tensors to be on the same device, but found at least two devices, "
            f"{first} and {second}! Move one of them with .to()."
        )
    return next(iter(found), None)
