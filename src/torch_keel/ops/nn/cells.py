"""The LSTM and GRU cells, after their matrix products. Each saves its gates in a workspace for its gradient."""

from __future__ import annotations

from typing import Any

from torch_keel import lang as k
from torch_keel.bridge.checks import expect_floats, expect_shape
from torch_keel.bridge.planning import planned
from torch_keel.kernels.general.elementwise import elementwise
from torch_keel.kernels.general.reduce import reduce
from torch_keel.kernels.general.reducers import Sum
from torch_keel.lang import maths
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View


def _gates(view: View | None, count: int) -> list[Any]:
    if view is None:
        return [None] * count
    parts = view.unflatten(-1, (count, view.shape[-1] // count))
    return [parts.select(view.ndim - 1, i) for i in range(count)]


def _sources(plan: Plan, count: int, state: View, *sources: View | None) -> list[Any]:
    """The gates of the input's product, the hidden state's, and their two biases."""
    expect_floats(plan.name, state, *sources)
    for i, source in enumerate(sources):
        if source is not None:
            shape = (state.shape[0], count * state.shape[-1])
            expect_shape(plan.name, "gates" if i < 2 else "a bias", source, shape if i < 2 else shape[1:])
    return [gate for source in sources for gate in _gates(source, count)]


def _total(*terms: Any) -> Any:
    first, *rest = (term for term in terms if term is not None)
    return sum(rest, first)


def _bias_gradient(plan: Plan, gates: View, wanted: bool) -> View | None:
    if not wanted:
        return None
    out = plan.empty(gates.shape[1:], gates.element)
    reduce(plan, Sum(gates.element.type), [out], [gates], [0])
    return out


def lstm_step(before: Any, *sources: Any) -> tuple[Any, ...]:
    admit, keep, candidate, show = (_total(*sources[gate::4]) for gate in range(4))
    admit, keep, candidate, show = maths.sigmoid(admit), maths.sigmoid(keep), maths.tanh(candidate), maths.sigmoid(show)
    cell = keep * before + admit * candidate
    return show * maths.tanh(cell), cell, admit, keep, candidate, show


@planned("_thnn_fused_lstm_cell")
def lstm(plan: Plan, inputs: View, hidden: View, before: View, bias: Any = None, other: Any = None) -> tuple[View, ...]:
    sources = _sources(plan, 4, before, inputs, hidden, bias, other)
    state, cell, workspace = (plan.empty(like.shape, before.element) for like in (before, before, inputs))
    elementwise(plan, lstm_step, [state, cell, *_gates(workspace, 4)], [before, *sources], cost=150)
    return state, cell, workspace


def lstm_slopes(by_state: Any, by_cell: Any, before: Any, cell: Any, *gates: Any) -> tuple[Any, ...]:
    admit, keep, candidate, show = gates
    squashed = maths.tanh(cell)
    by_cell += by_state * show * (1 - squashed * squashed)
    return (
        by_cell * keep,
        by_cell * candidate * admit * (1 - admit),
        by_cell * before * keep * (1 - keep),
        by_cell * admit * (1 - candidate * candidate),
        by_state * squashed * show * (1 - show),
    )


@planned("_thnn_fused_lstm_cell_backward_impl")
def lstm_backward(
    plan: Plan, by_state: Any, by_cell: Any, before: View, cell: View, workspace: View, has_bias: bool
) -> tuple[View | None, ...]:
    gates, by_before = plan.empty(workspace.shape, cell.element), plan.empty(cell.shape, cell.element)
    zero = k.Scalar(0, cell.element.type)
    inputs = [by_state or zero, by_cell or zero, before, cell, *_gates(workspace, 4)]
    elementwise(plan, lstm_slopes, [by_before, *_gates(gates, 4)], inputs, cost=50)
    return gates, by_before, _bias_gradient(plan, gates, has_bias)


def gru_step(before: Any, *sources: Any) -> tuple[Any, ...]:
    reset, keep = (maths.sigmoid(_total(*sources[gate::3])) for gate in range(2))
    recalled = _total(*sources[5::6])
    candidate = maths.tanh(_total(*sources[2::6]) + reset * recalled)
    return candidate + keep * (before - candidate), reset, keep, candidate, before, recalled


@planned("_thnn_fused_gru_cell")
def gru(plan: Plan, inputs: View, hidden: View, before: View, bias: Any = None, other: Any = None) -> tuple[View, View]:
    sources = _sources(plan, 3, before, inputs, hidden, bias, other)
    state = plan.empty(before.shape, before.element)
    workspace = plan.empty((before.shape[0], 5 * before.shape[1]), before.element)
    elementwise(plan, gru_step, [state, *_gates(workspace, 5)], [before, *sources], cost=100)
    return state, workspace


def gru_slopes(grad: Any, reset: Any, keep: Any, candidate: Any, before: Any, recalled: Any) -> tuple[Any, ...]:
    by_candidate = grad * (1 - keep) * (1 - candidate * candidate)
    by_reset, by_keep = by_candidate * recalled * reset * (1 - reset), grad * (before - candidate) * keep * (1 - keep)
    return grad * keep, by_reset, by_keep, by_candidate, by_reset, by_keep, by_candidate * reset


@planned("_thnn_fused_gru_cell_backward")
def gru_backward(plan: Plan, grad: View, workspace: View, has_bias: bool) -> tuple[View | None, ...]:
    inputs, hidden = (plan.empty((grad.shape[0], 3 * grad.shape[1]), grad.element) for _ in range(2))
    by_before = plan.empty(grad.shape, grad.element)
    elementwise(plan, gru_slopes, [by_before, *_gates(inputs, 3), *_gates(hidden, 3)], [grad, *_gates(workspace, 5)])
    return inputs, hidden, by_before, _bias_gradient(plan, inputs, has_bias), _bias_gradient(plan, hidden, has_bias)
