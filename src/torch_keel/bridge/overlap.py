"""When tensors overlap in memory, and the rules that most in-place ops follow then. `tangles` covers the other ops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from torch_keel.bridge import tensors
from torch_keel.lang import UnsupportedError
from torch_keel.plans.view import View
from torch_keel.runtime.storage.leases import number_of

_SHARED = (
    "unsupported operation: some elements of the input tensor and the written-to tensor refer to a "
    "single memory location. Please clone() the tensor before performing the operation."
)


def may_repeat(view: View) -> bool:
    """Whether two elements may lie at one address, as in an expanded tensor or the windows of `unfold`."""
    if view.is_contiguous:
        return False
    reach = 0
    for axis in reversed(view.order):
        if view.shape[axis] > 1 and view.strides[axis] <= reach:
            return True
        reach += (view.shape[axis] - 1) * view.strides[axis]
    return False


def refuse_self_overlap(view: View) -> None:
    """For a planner that writes the view. Invocations would race, so it is left to the CPU, which may refuse."""
    if may_repeat(view):
        raise UnsupportedError("several elements of the tensor that it writes share one place in memory")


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


def meet(a: Tensor, b: Tensor) -> bool:
    """Whether their ranges of addresses do. With gaps, they may still have no element in common."""
    if not share_storage(a, b):
        return False
    mine, theirs = bytes_of(a), bytes_of(b)
    return max(mine.start, theirs.start) < min(mine.stop, theirs.stop)


def is_same_view(a: Tensor, b: Tensor) -> bool:
    return a is b or (a.data_ptr(), a.itemsize, a.shape, a.stride()) == (b.data_ptr(), b.itemsize, b.shape, b.stride())


def is_visible(a: Tensor, b: Tensor) -> bool:
    """Whether they overlap in a way that PyTorch can see. It does not look at different views that have gaps."""
    return meet(a, b) and (is_same_view(a, b) or (_is_dense(a) and _is_dense(b)))


def untangled(args: Sequence[Any], in_step: bool) -> list[Any] | None:
    """The arguments, with copies of those that overlap the first; or None if none does.

    An op that works `in_step` reads each element just before it writes it, so it can take the very same view.
    """
    written, result = args[0], list(args)
    for i, other in enumerate(args[1:], 1):
        if not meet(written, other) or (in_step and is_same_view(written, other)):
            continue
        if is_visible(written, other) and not is_same_view(written, other):
            raise RuntimeError(_SHARED)
        result[i] = other.clone()
    return result if any(new is not old for new, old in zip(result, args)) else None


def refuse_sharing(name: str, target: Tensor, others: Sequence[Any]) -> None:
    """For an op that writes by index, no input may be the target itself."""
    for other in others:
        if share_storage(target, other) and other.data_ptr() == target.data_ptr() and is_visible(target, other):
            raise RuntimeError(f"{name}: {_SHARED}")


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
