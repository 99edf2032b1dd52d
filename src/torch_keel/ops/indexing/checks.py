"""What the indexing ops ask of their arguments."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_keel.ops import inference
from torch_keel.ops.layouts import wrap_axis
from torch_keel.runtime.settings import settings
from torch_keel.runtime.view import View


def rehearse(op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Raises the CPU's errors about dtypes, ranks and empty axes. The stand-ins hold zeros, which are valid indices."""

    def on_zeros(*given: Any, **named: Any) -> Any:
        return op(*[torch.zeros_like(x) if isinstance(x, Tensor) else x for x in given], **named)

    return inference.on_stand_ins(on_zeros, *args, **kwargs)


def with_axis(view: View) -> View:
    """A 0-dim tensor is indexed as if it had one element."""
    return view if view.ndim else view.view(1)


def axis_for_elements(x: View, dim: int, index: View, source: View | None = None) -> int:
    """Checks the sizes for `gather` and `scatter`, whose index has a place for each element."""
    axis = wrap_axis(dim, x.ndim)
    sizes = with_axis(index).shape
    too_large = any(i != axis and size > most for i, (size, most) in enumerate(zip(sizes, with_axis(x).shape)))
    if index.numel and (too_large or (source and any(a > b for a, b in zip(sizes, with_axis(source).shape)))):
        raise RuntimeError(
            f"Expected index {list(index.shape)} to be no larger than self {list(x.shape)} apart from dimension {axis}"
            + (f" and to be no larger size than src {list(source.shape)}" if source else "")
        )
    return axis


def vector(name: str, index: View) -> View:
    if index.ndim > 1:
        raise IndexError(f"{name}(): Index is supposed to be a vector, but got size {list(index.shape)}")
    return with_axis(index)


def must_repeat() -> bool:
    """Whether results must be the same, bit for bit, in every run."""
    return settings.recover or torch.are_deterministic_algorithms_enabled()


def refuse_sharing(name: str, target: Tensor, others: Sequence[Any]) -> None:
    """For an op that writes by index, no input may be the target itself."""
    start = target.data_ptr()
    for other in others:
        if isinstance(other, Tensor) and other.data_ptr() == start and other.numel() and target.numel():
            if other.is_contiguous() and target.is_contiguous():
                raise RuntimeError(
                    f"{name}: unsupported operation: some elements of the input tensor and the written-to tensor "
                    "refer to a single memory location. Please clone() the tensor before performing the operation."
                )
