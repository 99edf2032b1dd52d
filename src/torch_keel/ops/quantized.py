"""PyTorch's old quantized tensors: holding, moving and dequantizing them. Their other ops fall back to the CPU."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from torch_keel.bridge import registry, tensors

_INTEGERS = {"torch.qint8": torch.int8, "torch.quint8": torch.uint8, "torch.qint32": torch.int32}


class QuantizedTensor(Tensor):
    """Stands in for a quantized tensor, which PyTorch can make only with a C++ allocator.

    `model` is a quantized tensor on the CPU with the same scales and zero points, and no data of its own.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    integers: Tensor
    model: Tensor

    @staticmethod
    def __new__(cls: Any, integers: Tensor, model: Tensor) -> Any:
        options: Any = {"strides": integers.stride(), "dtype": model.dtype, "device": integers.device}
        made = Tensor._make_wrapper_subclass(cls, integers.shape, **options)
        made.integers, made.model = integers, model  # type: ignore[attr-defined]
        return made

    @classmethod
    def __torch_dispatch__(cls, op: OpOverload, _types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if kernel := _KERNELS.get(op.name().removeprefix("aten::")):
            return kernel(*args, **kwargs or {})
        return registry.fallback(op, args, kwargs or {}, "Keel has no kernel for it on quantized tensors")

    def __reduce_ex__(self, protocol: Any) -> Any:
        """It is saved as a tensor on the CPU."""
        return self.cpu().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Any:
        return self.clone()


def _is_per_tensor(x: Tensor) -> bool:
    return x.qscheme() == torch.per_tensor_affine


def _blank_like(x: Tensor, shape: Any) -> Tensor:
    if str(x.dtype) not in _INTEGERS:
        raise NotImplementedError(f"Keel holds quantized tensors of {', '.join(_INTEGERS)}, but not of {x.dtype}.")
    return torch.empty_quantized(shape, x, dtype=x.dtype, device="cpu")


def _moved(x: Tensor, *, device: torch.device | None = None, dtype: Any = None, **_: Any) -> Tensor:
    if dtype not in (None, x.dtype):
        raise RuntimeError(f"to: a {x.dtype} tensor cannot be cast to {dtype}. Call dequantize() first.")
    model = x.model if isinstance(x, QuantizedTensor) else _blank_like(x, [0])
    integers = x.int_repr().to(device or x.device)
    if tensors.is_ours(integers):
        return QuantizedTensor(integers, model)
    if _is_per_tensor(model):
        return torch._make_per_tensor_quantized_tensor(integers, model.q_scale(), model.q_zero_point())
    numbers = model.q_per_channel_scales(), model.q_per_channel_zero_points()
    return torch._make_per_channel_quantized_tensor(integers, *numbers, model.q_per_channel_axis())


def _dequantize(x: QuantizedTensor) -> Tensor:
    if _is_per_tensor(x.model):
        return (x.integers.float() - x.model.q_zero_point()) * x.model.q_scale()
    shape = [-1 if axis == x.model.q_per_channel_axis() else 1 for axis in range(x.dim())]
    numbers = x.model.q_per_channel_scales(), x.model.q_per_channel_zero_points()
    scales, zero_points = (each.float().view(shape).to(x.device) for each in numbers)
    return (x.integers.float() - zero_points) * scales


def _copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    if not isinstance(target, QuantizedTensor):
        return target.copy_(source.cpu() if target.is_quantized else source.dequantize())
    if source.dtype != target.dtype:
        raise NotImplementedError(f"copy_: Keel does not quantize {source.dtype} to {target.dtype}. Do it on the CPU.")
    target.integers.copy_(source.int_repr())
    target.model = source.model if isinstance(source, QuantizedTensor) else _blank_like(source, [0])
    return target


def _set(x: QuantizedTensor, *place: Any) -> Tensor:
    x.integers.set_(*place)
    return x


def _asking(name: str) -> Callable[[QuantizedTensor], Any]:
    def ask(x: QuantizedTensor) -> Any:
        answer = getattr(torch.ops.aten, name)(x.model)
        return answer.to(x.device) if isinstance(answer, Tensor) else answer

    return ask


def _factory(name: str) -> Callable[..., Tensor]:
    """`torch.load` makes an empty tensor, and then sets its storage."""

    def empty(shape: list[int], *, device: torch.device, **options: Any) -> Tensor:
        options = {word: value.cpu() if isinstance(value, Tensor) else value for word, value in options.items()}
        return _moved(getattr(torch.ops.aten, name)(shape, device=torch.device("cpu"), **options), device=device)

    return empty


_QUESTIONS = "qscheme q_scale q_zero_point q_per_channel_scales q_per_channel_zero_points q_per_channel_axis".split()
_KERNELS: dict[str, Callable[..., Any]] = {
    **{name: _asking(name) for name in _QUESTIONS},
    **dict.fromkeys(("_to_copy", "clone"), _moved),
    **dict.fromkeys(("detach", "alias"), lambda x: QuantizedTensor(x.integers, x.model)),
    "int_repr": lambda x: x.integers.clone(),
    "dequantize.self": _dequantize,
    "copy_": _copy,
    "set_.source_Storage_storage_offset": _set,
}

registry.register_for("Quantized", "_to_copy", _moved)
for _name in ("_empty_affine_quantized", "_empty_per_channel_affine_quantized"):
    if registry.find(_name):
        registry.register_for("Quantized", _name, _factory(_name))
