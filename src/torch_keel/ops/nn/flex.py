"""Flex attention, forward and backward. The arguments are those of PyTorch's two higher-order ops.

What the fused kernels cannot take is left to PyTorch's own formula, on the device, a few queries at a time.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_keel import lang as k
from torch_keel.bridge.checks import require
from torch_keel.bridge.planning import operation
from torch_keel.kernels import attention as kernels
from torch_keel.kernels.attention import flex
from torch_keel.kernels.general.coordinates import ceil_div
from torch_keel.kernels.general.elementwise import elementwise
from torch_keel.ops.nn.attention import FLOATS, grouped, like
from torch_keel.ops.nn.modifiers import POSITION, modifier
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View

log = logging.getLogger("torch_keel.flex")

_MOST_SCORES = 2**24  # in memory at once, in PyTorch's formula
_LN2 = math.log(2)  # the ops keep logarithms to base 2


class _Blocks(NamedTuple):
    """What a BlockMask says."""

    # The counts and indices of partial blocks of keys, and of full ones. Empty if it has no blocks.
    lists: Sequence[Tensor | None]
    size: tuple[int, int]
    mask: Callable[..., Tensor]

    @classmethod
    def of(cls, given: Sequence[Any]) -> _Blocks:
        from torch.nn.attention.flex_attention import _LARGE_SPARSE_BLOCK_SIZE

        size = int(given[-3]), int(given[-2])
        return cls(() if min(size) == _LARGE_SPARSE_BLOCK_SIZE else given[2:6], size, given[-1])


def _plan_states(plan: Plan, lists: Sequence[Any], size: Sequence[int], scores: Sequence[int]) -> View:
    rows, columns = (ceil_div(length, each) for length, each in zip(scores[2:], size))
    for counts, indices in (lists[:2], lists[2:]):
        fits = not counts or (counts.ndim == 3 and indices.shape[:-1] == counts.shape and counts.shape[2] == rows)
        require(
            fits and (not counts or all(n in (1, whole) for n, whole in zip(counts.shape[:2], scores))),
            f"flex_attention: block counts of shape {counts and list(counts.shape)} do not fit scores {list(scores)}",
        )
    outer = (max(counts.shape[axis] for counts in lists[::2] if counts) for axis in range(2))
    return flex.block_states(plan, (*outer, rows, columns), lists)


def _problem(plan: Plan, query: View, key: View, value: View, scale: float, *given: Any) -> kernels.Attention:
    (score, slope, mask), captured, lists, size = given
    scores, states = (*query.shape[:3], key.shape[2]), None
    if lists:
        states = _plan_states(plan, lists, size, scores)
        states = states.expand((*scores[:2], *states.shape[2:]))
    query, key, value = (grouped(view.expand((scores[0], *view.shape[1:])), key) for view in (query, key, value))
    flexing = flex.Flex(score, slope, mask, captured, states, size)
    return kernels.Attention(query, key, value, None, False, scale, 0.0, None, flexing)


def _to_base_two(log_sum: k.Value, peak: k.Value) -> tuple[k.Value, k.Value]:
    return k.where(peak == -math.inf, peak, log_sum / _LN2), peak / _LN2


def _plan_forward(plan: Plan, query: View, key: View, value: View, *rest: Any) -> tuple[View, ...]:
    out, notes = like(plan, query, value.shape[3]), [plan.empty(query.shape[:3], k.float32) for _ in range(2)]
    log_sums, peaks = (grouped(view, key).unsqueeze(-1) for view in notes)
    kernels.forward(plan, grouped(out, key), log_sums, None, _problem(plan, query, key, value, *rest), peaks)
    elementwise(plan, _to_base_two, notes, notes)
    return out, *notes


def _from_base_two(log_sum: k.Value, grad: k.Number) -> tuple[k.Value, k.Number]:
    return k.where(log_sum == -math.inf, 0.0, log_sum * _LN2), grad / _LN2


def _plan_backward(plan: Plan, saved: Sequence[Any], query: View, key: View, value: View, *rest: Any) -> list[View]:
    grad, out, log_sums, grad_log_sums = saved
    notes = [plan.empty(log_sums.shape, k.float32) for _ in range(2)]
    elementwise(plan, _from_base_two, notes, [log_sums, grad_log_sums or 0.0])
    grads = [like(plan, x.restride((query.shape[0], *x.shape[1:]), x.strides), x.shape[3]) for x in (query, key, value)]
    logs, grad_logs = (grouped(view, key).unsqueeze(-1) for view in notes)
    given = grouped(grad, key), grouped(out, key), logs, _problem(plan, query, key, value, *rest), grad_logs
    kernels.backward(plan, [grouped(view, key) for view in grads], *given)
    return grads


_forward = operation(_plan_forward, "flex_attention.forward")
_backward = operation(_plan_backward, "flex_attention.backward")
_states = operation(_plan_states, "flex_attention.blocks")


def _fused(
    sides: Sequence[Tensor], scale: float, score: Any, slope: Any, blocks: _Blocks, *captured: Sequence[Any]
) -> tuple[Any, ...]:
    """The kernels' arguments."""
    query, key, value = sides
    device = query.device
    # Whole numbers, such as an offset, change from call to call. As tensors they need no new kernel.
    for_score, for_mask = (
        [x.to(device) if isinstance(x, Tensor) else torch.full((), x, device=device) for x in some] for some in captured
    )
    if query.dtype not in FLOATS or not all(x.numel() for x in (*sides, *for_score, *for_mask)):
        raise k.UnsupportedError("it is in float64, or a tensor is empty")
    modifiers = (
        modifier(score, (torch.float32, *POSITION), for_score, 0, k.float32, device),
        slope and modifier(slope, (torch.float32, *POSITION, torch.float32), for_score, 0, k.float32, device),
        modifier(blocks.mask, POSITION, for_mask, len(for_score), k.bool8, device),
    )
    tensors = [x.resolve_conj().resolve_neg() for x in (*for_score, *for_mask)]
    return query, key.to(query.dtype), value.to(query.dtype), scale, modifiers, tensors, blocks.lists, blocks.size


def _pieces(query: Tensor, key: Tensor, blocks: _Blocks) -> Iterator[tuple[slice, Callable[..., Any], Any]]:
    """Some queries; what makes a modifier count positions from the first of them; and their block mask."""
    scores = (*query.shape[:3], key.shape[2])
    states = _states(blocks.lists, blocks.size, scores).expand(*scores[:2], -1, -1) if blocks.lists else None
    step = max(1, _MOST_SCORES // max(1, scores[0] * scores[1] * scores[3]))

    def mask(b: Tensor, h: Tensor, i: Tensor, j: Tensor, *captured: Any) -> Tensor:
        counts = blocks.mask(b, h, i, j, *captured)
        if states is None:
            return counts
        state = states[b, h, i // blocks.size[0], j // blocks.size[1]]
        return (state == flex.FULL) | ((state == flex.PARTIAL) & counts)

    for start in range(0, max(1, scores[2]), step):

        def shifted(function: Any, place: int = 3, start: int = start) -> Any:
            return function and (lambda *args: function(*args[:place], args[place] + start, *args[place + 1 :]))

        yield slice(start, start + step), shifted, (shifted(mask, 2),)


def _check(query: Tensor, key: Tensor, value: Tensor) -> None:
    fits = key.shape[:3] == value.shape[:3] and key.shape[0] in (1, query.shape[0])
    require(fits, f"flex_attention: got shapes {list(query.shape)}, {list(key.shape)} and {list(value.shape)}")


def forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score: Any,
    block_mask: Sequence[Any],
    scale: float,
    options: dict[str, Any],
    for_score: tuple[Any, ...] = (),
    for_mask: tuple[Any, ...] = (),
) -> Any:
    from torch._higher_order_ops.flex_attention import sdpa_dense

    _check(query, key, value)
    blocks = _Blocks.of(block_mask)
    try:
        return _forward(*_fused((query, key, value), scale, score, None, blocks, for_score, for_mask))
    except k.UnsupportedError as error:
        log.info("flex_attention is not fused: %s", error)
    parts = [
        sdpa_dense(query[:, :, rows], key, value, shifted(score), mask, scale, options, for_score, for_mask)
        for rows, shifted, mask in _pieces(query, key, blocks)
    ]
    return tuple(torch.cat(some, 2) for some in zip(*parts))


def backward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    log_sums: Tensor,
    grad: Tensor | None,
    grad_log_sums: Tensor | None,
    score: Any,
    joint: Any,
    block_mask: Sequence[Any],
    scale: float,
    options: dict[str, Any],
    for_score: Sequence[Any] = (),
    for_mask: Sequence[Any] = (),
) -> Any:
    """`joint` gives the gradients of all the arguments of `score`, with None for those that need none."""
    from torch._higher_order_ops.flex_attention import sdpa_dense_backward

    blocks, grad = _Blocks.of(block_mask), torch.zeros_like(out) if grad is None else grad
    learnt = [each is not None for each in joint.graph.output_node().args[0][5:]]
    try:
        if any(learnt):
            raise k.UnsupportedError("a captured tensor needs a gradient")
        given = _fused((query, key, value), scale, score, joint, blocks, for_score, for_mask)
        grads = _backward((grad, out, log_sums, grad_log_sums), *given)
        return *(g.sum_to_size(x.shape).to(x.dtype) for g, x in zip(grads, (query, key, value))), (None,) * len(learnt)
    except k.UnsupportedError as error:
        log.info("flex_attention's backward pass is not fused: %s", error)
    captured = tuple(
        x.detach().requires_grad_(flag) if isinstance(x, Tensor) else x for x, flag in zip(for_score, learnt)
    )
    shared = [key, value, *(x for x, flag in zip(captured, learnt) if flag)]
    grad_query, sums = (
        torch.empty_like(query),
        [torch.zeros_like(x, dtype=torch.promote_types(x.dtype, torch.float32)) for x in shared],
    )
    for rows, shifted, mask in _pieces(query, key, blocks):
        saved = (x if x is None else x[:, :, rows] for x in (out, log_sums, grad, grad_log_sums))
        arguments: list[Any] = [query[:, :, rows], key, value, *saved, shifted(score), shifted(joint), mask, scale]
        arguments += [options, captured, for_mask]
        grad_query[:, :, rows], by_key, by_value, more = sdpa_dense_backward(*arguments)
        torch._foreach_add_(sums, [by_key, by_value, *(x for x, flag in zip(more, learnt) if flag and x is not None)])
    grad_key, grad_value, *rest = (total.to(x.dtype) for total, x in zip(sums, shared))
    return grad_query, grad_key, grad_value, tuple(rest.pop(0) if flag else None for flag in learnt)
