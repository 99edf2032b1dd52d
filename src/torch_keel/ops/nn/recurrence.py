"""One recurrent layer in one direction, through time. PyTorch's formula calls several ops for each step.

Here a plan holds a few steps, so that sequences of any length share their plans, and the weight's gradient is one
product. A state's history has a row for each step and one for its start, which is the last if the layer runs backwards.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_keel import lang as k
from torch_keel.bridge import tensors
from torch_keel.bridge.planning import operation
from torch_keel.kernels.gemm.matmul import matmul
from torch_keel.kernels.nn.gates import by_gates
from torch_keel.lang import maths
from torch_keel.ops.nn import cells
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View

_STEPS = 5  # time steps in one plan. With more, it would have too many launches to get a shortcut


@dataclass(frozen=True)
class Cell:
    """The arithmetic of one time step of a kind of layer, after its matrix products, as kernel expressions.

    The states are the hidden state and, in an LSTM, the cell state. The carried state is the last of these.

    `step` takes the carried state, the gates computed from the input, and those computed from the hidden state. It
    gives the new states, and then the values to save for the gradient.

    `slopes` takes the gradients of the new states, the carried state's gradient so far, that state's old and new
    values, and what was saved. It gives the carried state's updated gradient, and then those of the gates. If
    `gates_differ`, it gives one set for the input's gates and one for the hidden state's.
    """

    name: str
    gates: int  # how many there are
    saved: int  # how many values `step` saves
    step: Callable[..., Any]
    slopes: Callable[..., Any]
    states: int = 1
    gates_differ: bool = False


def _lstm_slopes(by_state: Any, by_cell: Any, so_far: Any, *rest: Any) -> tuple[Any, ...]:
    by_before, *by_gates = cells.lstm_slopes(by_state, by_cell, *rest)
    return so_far + by_before, *by_gates


def _gru_slopes(by_state: Any, so_far: Any, before: Any, after: Any, *saved: Any) -> tuple[Any, ...]:
    by_before, *by_gates = cells.gru_slopes(by_state, *saved)
    return so_far + by_before, *by_gates


def _elman(name: str, squash: Callable[[Any], Any], slope: Callable[[Any, Any], Any]) -> Cell:
    return Cell(name, 1, 0, lambda _, a, b: (squash(a + b),), lambda by, so_far, _, y: (so_far, slope(by, y)))


CELLS = [
    Cell("lstm", 4, 4, cells.lstm_step, _lstm_slopes, states=2),
    Cell("gru", 3, 5, cells.gru_step, _gru_slopes, gates_differ=True),
    _elman("rnn_tanh", maths.tanh, lambda by, y: by * (1 - y * y)),
    _elman("rnn_relu", lambda x: k.where(x <= 0, 0.0, x), lambda by, y: k.where(y <= 0, 0.0, by)),
]


def _times(count: int, backwards: bool) -> Iterator[tuple[int, int, int]]:
    """Each step in its turn, with the rows of a history before and after it."""
    for time in reversed(range(count)) if backwards else range(count):
        yield time, time + backwards, time + (not backwards)


def _rows(views: Sequence[View], row: int) -> list[View]:
    return [view.select(0, row) for view in views]


def _plan_steps(
    plan: Plan, cell: Cell, backwards: bool, weight: View, bias: Any, given: list[View], histories: list[View]
) -> None:
    """`given` holds the gates from the input, and then room for what is saved, if that is wanted."""
    count, batch, _ = given[0].shape
    width = weight.shape[1]
    recalled = plan.empty(given[0].shape[1:], weight.element)
    unwanted = [plan.empty((batch, cell.saved * width), weight.element)] if cell.saved and len(given) == 1 else []
    for time, before, after in _times(count, backwards):
        with plan.temporaries():
            matmul(plan, recalled, histories[0].select(0, before), weight.transpose(), addend=bias)
        gates, *saved = _rows(given, time)
        outputs, inputs = [*_rows(histories, after), *saved, *unwanted], [histories[-1].select(0, before), gates]
        by_gates(plan, cell.step, width, outputs, [*inputs, recalled], cost=150)


def _plan_slopes(
    plan: Plan, cell: Cell, backwards: bool, weight: View, given: list[View], histories: list[View]
) -> None:
    """`given` holds what was saved, and room for the gates' gradients.

    `histories` holds the carried state's history, and then the gradient of each state's history.
    """
    last, *gradients = histories
    for time, after, before in _times(given[0].shape[0], not backwards):
        saved, by_step = _rows(given[: bool(cell.saved)], time), _rows(given[bool(cell.saved) :], time)
        so_far = _rows(gradients, before)
        inputs = [*_rows(gradients, after), so_far[-1], last.select(0, before), last.select(0, after), *saved]
        by_gates(plan, cell.slopes, weight.shape[1], [so_far[-1], *by_step], inputs, cost=60)
        with plan.temporaries():
            matmul(plan, so_far[0], by_step[-1], weight, addend=so_far[0])


_steps, _slopes = operation(_plan_steps, "recurrent_layer"), operation(_plan_slopes, "recurrent_layer_backward")


def _pieces(given: list[Tensor], histories: list[Tensor], backwards: bool) -> Iterator[list[list[Tensor]]]:
    starts = range(0, len(given[0]), _STEPS)
    for start in reversed(starts) if backwards else starts:
        yield [[x[start : start + _STEPS + more] for x in each] for more, each in enumerate((given, histories))]


def _run(
    cell: Cell,
    backwards: bool,
    gates: Tensor,
    weight: Tensor,
    bias: Any,
    firsts: Sequence[Tensor],
    saved: list[Tensor],
) -> tuple[Tensor, ...]:
    histories = [first.new_empty(len(gates) + 1, *first.shape) for first in firsts]
    for history, first in zip(histories, firsts):
        history[-backwards] = first
    for piece in _pieces([gates.contiguous(), *saved], histories, backwards):
        _steps(cell, backwards, weight, bias, *piece)
    return tuple(histories)


def _by_formula(cell: Cell, backwards: bool, gates: Tensor, weight: Tensor, bias: Any, *firsts: Tensor) -> Any:
    """The same histories from PyTorch's cell, which has a second derivative and takes batched gradients."""
    step, same = getattr(torch, f"{cell.name}_cell"), torch.eye(len(weight), dtype=weight.dtype, device=weight.device)
    biases, states = () if bias is None else (torch.zeros_like(bias), bias), [firsts]
    for each in gates.flip(0) if backwards else gates:
        made = step(each, states[-1] if cell.states > 1 else states[-1][0], same, weight, *biases)
        states.append(made if cell.states > 1 else (made,))
    return [torch.stack(history[::-1] if backwards else history) for history in zip(*states)]


class _Layer(torch.autograd.Function):
    """A layer's whole run through time, as one node of the autograd graph."""

    @staticmethod
    def forward(ctx: Any, cell: Cell, backwards: bool, gates: Tensor, weight: Tensor, bias: Any, *firsts: Any) -> Any:
        saved = [gates.new_empty(*gates.shape[:2], cell.saved * weight.shape[1])] if cell.saved else []
        histories = _run(cell, backwards, gates, weight, bias, firsts, saved)
        ctx.cell, ctx.backwards = cell, backwards
        ctx.save_for_backward(gates, weight, bias, *firsts, *histories, *saved)
        return histories

    @staticmethod
    def backward(ctx: Any, *above: Tensor) -> Any:
        cell, backwards, kept, wanted = ctx.cell, ctx.backwards, ctx.saved_tensors, ctx.needs_input_grad[2:]
        inputs, histories, saved = kept[: len(wanted)], kept[len(wanted) :][: cell.states], kept[3 + 2 * cell.states :]
        if torch.is_grad_enabled() or not (tensors.are_plain(*above) and all(map(torch._C._has_storage, above))):
            with torch.enable_grad():
                inputs = [
                    x.view_as(x) if flag else x for x, flag in zip(inputs, wanted)
                ]  # so that a tensor passed twice gets two gradients
                results = _by_formula(cell, backwards, *inputs)
            chosen = [x for x, flag in zip(inputs, wanted) if flag]
            found = iter(torch.autograd.grad(results, chosen, above, create_graph=torch.is_grad_enabled()))
            return None, None, *(next(found) if flag else None for flag in wanted)
        gates, weight = inputs[:2]
        gradients = [each.clone(memory_format=torch.contiguous_format) for each in above]
        by_step = [gates.new_empty(gates.shape) for _ in range(1 + cell.gates_differ)]
        for piece in _pieces([*saved, *by_step], [histories[-1], *gradients], not backwards):
            _slopes(cell, backwards, weight, *piece)
        by_recalled, before = by_step[-1].flatten(0, 1), histories[0][1:] if backwards else histories[0][:-1]
        by_weight = by_recalled.T @ before.flatten(0, 1) if wanted[1] else None
        by_bias = by_recalled.sum(0) if wanted[2] else None
        return None, None, by_step[0], by_weight, by_bias, *(each[-backwards] for each in gradients)


def histories_of(cell: Cell, backwards: bool, gates: Tensor, weight: Tensor, bias: Any, firsts: list[Tensor]) -> Any:
    """`gates` is [time, batch, gate], from the input. The weight and bias are those on the state."""
    if torch.is_grad_enabled():
        return _Layer.apply(cell, backwards, gates, weight, bias, *firsts)
    return _run(cell, backwards, gates, weight, bias, firsts, [])
