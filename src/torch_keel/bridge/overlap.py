"""What to do when an op writes memory that it also reads."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from torch_keel.bridge import registry, tensors
from torch_keel.plans.view import View
from torch_keel.runtime.storage.leases import number_of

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


def bytes_of(tensor: Tensor) -> range:
    """The addresses from a tensor's first byte to its last. Those of different storages never meet."""
    start = tensor.data_ptr()
    return range(start, start + tensors.span(tensor.shape, tensor.stride()) * tensor.element_size())


def share_storage(target: Tensor, other: Any) -> bool:
    if not isinstance(other, Tensor):
        return False
    return number_of(other.data_ptr()) == number_of(target.data_ptr())


def _is_dense(tensor: Tensor) -> bool:
    return len(bytes_of(tensor)) == tensor.nbytes and 0 not in tensor.stride()


def untangled(args: Sequence[Any], in_step: bool) -> list[Any] | None:
    """The arguments, with copies of those that overlap the first; or None if none does.

    An op that works `in_step` reads each element just before it writes it, so it can take the very same view.
    """
    written, result = args[0], list(args)
    mine = bytes_of(written)
    for i, other in enumerate(args[1:], 1):
        theirs = bytes_of(other) if isinstance(other, Tensor) else range(0)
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


def entangled(written: Sequence[Sequence[Tensor]], read: Sequence[Sequence[Tensor]]) -> bool:
    """For an op on lists, whether the order in which it takes the rows can matter.

    It can if a written tensor overlaps any tensor other than the very same view in its own row.
    """
    numbers = [number_of(x.data_ptr()) for each in written for x in each]
    mine = set(numbers)
    if len(mine) == len(numbers) and mine.isdisjoint([number_of(x.data_ptr()) for each in read for x in each]):
        return False
    spans: dict[tuple[Any, ...], bool] = {}
    for writes, lists in ((False, read), (True, written)):
        for each in lists:
            for row, x in enumerate(each):
                if place := bytes_of(x):
                    spans[place.start, place.stop, row, x.shape, x.stride()] = writes
    written_end = any_end = 0
    for (start, end, *_), writes in sorted(spans.items()):
        if start < (any_end if writes else written_end):
            return True
        any_end, written_end = max(any_end, end), max(written_end, end * writes)
    return False


def let_source_overlap(name: str) -> None:
    """Lets the last argument of a registered op be a part of the first, as in `x.fill_(x[0])`, which the CPU takes."""
    kernel = registry.OPS[name]

    @functools.wraps(kernel)
    def from_a_copy(target: Tensor, *args: Any) -> Any:
        *others, source = args
        return kernel(target, *others, source.clone() if share_storage(target, source) else source)

    registry.OPS[name] = from_a_copy
