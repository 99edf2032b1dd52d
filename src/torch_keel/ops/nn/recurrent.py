"""Stacks of LSTM, GRU and Elman layers. Each multiplies its input for all steps at once, and then runs through time."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_keel.bridge import registry, tensors
from torch_keel.bridge.checks import require
from torch_keel.ops.nn.recurrence import CELLS, Cell, histories_of

_FEWEST_STEPS = 3  # for shorter sequences, PyTorch's own version calls fewer ops
_MOST_PADDED = 4  # padding may make the work of packed sequences this many times larger
_FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)


def _sweep(cell: Cell, backwards: bool, gates: Tensor, *rest: Any) -> tuple[Tensor, list[Tensor]]:
    """The outputs, and the last states."""
    histories = histories_of(cell, backwards, gates, *rest)
    return histories[0][:-1] if backwards else histories[0][1:], [each[0 if backwards else -1] for each in histories]


class _Packing:
    """Runs a layer over packed sequences, by gathering them into a padded batch and picking the real steps out again.

    A short sequence is padded by repeating its last step. The layer always runs forwards: for the other direction, each
    sequence is gathered in reverse.
    """

    def __init__(self, batch_sizes: Tensor, device: torch.device) -> None:
        times = torch.arange(len(batch_sizes), device="cpu")[:, None]
        columns = torch.arange(int(batch_sizes[0]), device="cpu")
        real, starts = columns < batch_sizes[:, None], batch_sizes.cumsum(0) - batch_sizes
        lengths = real.sum(0)
        orders = (times.minimum(lengths - 1), (lengths - 1 - times).clamp(min=0))
        self._shape, self._ends = real.shape, (lengths * len(columns) + columns).to(device)
        self._inputs = [(starts[order] + columns).flatten().to(device) for order in orders]
        self._outputs = [((order + 1) * len(columns) + columns)[real].to(device) for order in orders]

    def sweep(self, cell: Cell, backwards: bool, gates: Tensor, *rest: Any) -> tuple[Tensor, list[Tensor]]:
        padded = gates.index_select(0, self._inputs[backwards]).view(*self._shape, -1)
        rows = [history.flatten(0, 1) for history in histories_of(cell, False, padded, *rest)]
        return rows[0].index_select(0, self._outputs[backwards]), [each.index_select(0, self._ends) for each in rows]


class _Stack:
    """The layers of one call of a recurrent op, with their weights and first states. It runs them in turn."""

    def __init__(self, cell: Cell, start: Any, parameters: list[Tensor], has_biases: bool, *options: Any) -> None:
        self._depth, self._dropout, self._training, bidirectional = options
        self._cell, self._firsts, self._sides = cell, start if cell.states > 1 else [start], 1 + bidirectional
        # PyTorch's own version pairs an LSTM's two states layer by layer, and would read past the end of the shorter.
        layers = [first.shape[:1] for first in self._firsts]
        require(all(each == layers[0] for each in layers), f"{cell.name}: the first states differ in their layers")
        self._each = each = 4 if has_biases else 2
        self._weights = [parameters[at : at + each] for at in range(0, len(parameters), each)]

    def fits(self, x: Tensor, batch: int) -> bool:
        """Whether `run` can take these. If not, PyTorch's own version of the op runs, and raises for bad ones."""
        cell, firsts, weights = self._cell, self._firsts, self._weights
        given = [x, *firsts, *(each for group in weights for each in group)]
        if len(firsts) != cell.states or len(weights) != self._depth * self._sides or not tensors.are_plain(*given):
            return False
        if x.dtype not in _FLOATS or any(t.dtype != x.dtype or t.device != x.device or not t.numel() for t in given):
            return False
        width = firsts[0].size(-1)
        for number, group in enumerate(weights):
            taken, made = x.shape[-1] if number < self._sides else self._sides * width, cell.gates * width
            if [each.shape for each in group] != [(made, taken), (made, width), (made,), (made,)][: self._each]:
                return False
        return all(first.shape == (len(weights), batch, width) for first in firsts)

    def run(self, x: Tensor, sweep: Callable[..., tuple[Tensor, list[Tensor]]]) -> list[Tensor]:
        lasts: list[list[Tensor]] = []
        for layer in range(self._depth):
            if layer and self._dropout and self._training:
                x = torch.dropout(x, self._dropout, True)
            outputs = []
            for backwards in (False, True)[: self._sides]:
                on_input, weight, *biases = self._weights[len(lasts)]
                input_bias, bias = biases or (None, None)
                gates, firsts = (
                    torch.nn.functional.linear(x, on_input, input_bias),
                    [h[len(lasts)] for h in self._firsts],
                )
                output, last = sweep(self._cell, backwards, gates, weight, bias, firsts)
                outputs.append(output)
                lasts.append(last)
            x = torch.cat(outputs, -1)
        return [x, *map(torch.stack, zip(*lasts))]


def _on_padded(cell: Cell, formula: Callable[..., Any], x: Tensor, *args: Any) -> Any:
    stack, batch_first = _Stack(cell, *args[:-1]), args[-1]
    if x.dim() != 3 or x.shape[batch_first] < _FEWEST_STEPS or not stack.fits(x, x.shape[not batch_first]):
        return formula(x, *args)
    output, *lasts = stack.run(x.transpose(0, 1) if batch_first else x, _sweep)
    return output.transpose(0, 1) if batch_first else output, *lasts


def _on_packed(cell: Cell, formula: Callable[..., Any], x: Tensor, batch_sizes: Tensor, *args: Any) -> Any:
    batch_sizes = batch_sizes.cpu()  # PyTorch's version would read them through their pointer
    stack, listed = _Stack(cell, *args), batch_sizes.dim() == 1 and tensors.are_plain(batch_sizes)
    sizes = batch_sizes.tolist() if listed and x.dim() == 2 else []
    usual = len(sizes) >= _FEWEST_STEPS and sizes == sorted(sizes, reverse=True) and sum(sizes) == len(x)
    # A ReLU's state could overflow in the padding, and spoil the gradients.
    usual = usual and cell.name != "rnn_relu" and len(sizes) * sizes[0] <= _MOST_PADDED * len(x)
    if not usual or not stack.fits(x, sizes[0]):
        return formula(x, batch_sizes, *args)
    return tuple(stack.run(x, _Packing(batch_sizes, x.device).sweep))


for _cell in CELLS:
    for _name, _run in {f"{_cell.name}.input": _on_padded, f"{_cell.name}.data": _on_packed}.items():
        registry.AUTOGRAD_OPS[_name] = functools.partial(_run, _cell, tensors.cpu_kernel(_name))
        registry.register(_name, registry.AUTOGRAD_OPS[_name])
