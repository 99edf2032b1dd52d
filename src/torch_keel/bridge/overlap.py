"""What to do when an op writes memory that it also reads."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from torch_keel.bridge import registry, tensors
from torch_keel.plans.view import View

SHARED = (
    "unsupported operation: some elements of the input tensor and the written-to tensor refer to a "
    "single memory location. Please clone() the tensor before performing the operation."
)


def refuse_self_overlap(view: View) -> None:
    if any(size > 1 and not stride for size, stride in zip(view.shape, view.strides)) and view.numel:
        raise RuntimeError(
            "unsupported operation: more than one element of the written-to tensor refers to a single memory "
            "location. Please clone() the tensor before performing the operation."
        )


def _bytes(tensor: Tensor) -> range:
    start = tensor.data_ptr()
    return range(start, start + tensors.span(tensor.shape, tensor.stride()) * tensor.element_size())


def share_storage(target: Tensor, other: Any) -> bool:
    if not isinstance(other, Tensor):
        return False
    return (other.data_ptr() >> tensors.OFFSET_BITS) == (target.data_ptr() >> tensors.OFFSET_BITS)


def _is_dense(tensor: Tensor) -> bool:
    return len(_bytes(tensor)) == tensor.nbytes and 0 not in tensor.stride()


def untangled(args: Sequence[Any], in_step: bool) -> list[Any] | None:
    """The arguments, with copies of those that overlap the first; or None if none does.

    An op that works `in_step` reads each element just before it writes it, so it can take the very same view.
    """
    written, result = args[0], list(args)
    mine = _bytes(written)
    for i, other in enumerate(args[1:], 1):
        theirs = _bytes(other) if isinstance(other, Tensor) else range(0)
        if max(mine.start, theirs.start) >= min(mine.stop, theirs.stop):
            continue
        same = mine == theirs and written.stride() == other.stride() and written.shape == other.shape
        if same and in_step:
            continue
        if not same and _is_dense(written) and _is_dense(other):
            raise RuntimeError(SHARED)
        result[i] = other.clone()
    return result if any(new is not old for new, old in zip(result, args)) else None


def refuse_sharing(name: str, target: Tensor, others: Sequence[Any]) -> None:
    """For an op that writes by index, no input may be the target itself."""
    start = target.data_ptr()
    for other in others:
        if isinstance(other, Tensor) and other.data_ptr() == start and other.numel() and target.numel():
            if other.is_contiguous() and target.is_contiguous():
                raise RuntimeError(f"{name}: {SHARED}")


def let_source_overlap(name: str) -> None:
    """Lets the last argument of a registered op be a part of the first, as in `x.fill_(x[0])`, which the CPU takes."""
    kernel = registry.OPS[name]

    @functools.wraps(kernel)
    def from_a_copy(target: Tensor, *args: Any) -> Any:
        *others, source = args
        return kernel(target, *others, source.clone() if share_storage(target, source) else source)

    registry.OPS[name] = from_a_copy
