"""``make_graphed_callables``: graphs for a function's forward and backward passes, as one autograd node."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from torch_keel.bridge import tensors
from torch_keel.frontend.api import selection
from torch_keel.frontend.api.graphs import Graph, Pool, graph

Function = Callable[..., Any]


def make_graphed_callables(
    callables: Function | Sequence[Function],
    sample_args: Sequence[Any],
    num_warmup_iters: int = 3,
    allow_unused_input: bool = False,
    pool: Pool | None = None,
    capture_error_mode: str = "global",
) -> Any:
    """Mirrors ``torch.cuda.make_graphed_callables``. A module is changed in place, and given back."""
    if not isinstance(callables, tuple | list):
        return make_graphed_callables((callables,), (sample_args,), num_warmup_iters, allow_unused_input)[0]  # type: ignore[arg-type]
    if len(callables) != len(sample_args):
        raise ValueError(f"make_graphed_callables: {len(callables)} callables, but {len(sample_args)} tuples of args.")
    return tuple(
        _graphed(each, args, num_warmup_iters, allow_unused_input) for each, args in zip(callables, sample_args)
    )


def _graphed(function: Function, samples: Sequence[Any], warm_ups: int, allow_unused: bool) -> Function:
    if not isinstance(function, torch.nn.Module):
        return _Passes(function, samples, [], warm_ups, allow_unused)
    module, eager, mode = function, function.forward, function.training
    passes = _Passes(eager, samples, list(module.parameters()), warm_ups, allow_unused)
    module.forward = lambda *args: passes(*args) if module.training == mode else eager(*args)
    return module


def _copies(given: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    """The next replay overwrites a graph's results, and the caller may still want them then."""
    inexact = [x for x in given if x is not None and x.is_floating_point()]
    together = iter(torch._foreach_mul(inexact, 1) if inexact else ())
    return tuple(x if x is None else next(together) if x.is_floating_point() else x.clone() for x in given)


class _Passes:
    """The two graphs, and the tensors that they read and write."""

    def __init__(
        self, function: Function, samples: Sequence[Any], parameters: list[Tensor], warm_ups: int, allow_unused: bool
    ) -> None:
        given, structure = tree_flatten(tuple(samples))
        if not all(isinstance(x, Tensor) and tensors.is_ours(x) for x in given):
            raise TypeError("make_graphed_callables: sample_args may hold only tensors, on a Keel device.")
        self._arguments = [x.detach().clone().requires_grad_(x.requires_grad) for x in given]
        self._parameters, self._allow_unused = parameters, allow_unused
        args = tree_unflatten(self._arguments, structure)
        self._forward, self._backward, self.calls = Graph(), Graph(), 0
        with selection.device_of((*given, *parameters, torch.empty(0))[0]):
            for _ in range(warm_ups):
                outputs = tree_leaves(function(*args))
                self._gradients_of(outputs, [torch.zeros_like(x) for x in outputs])
            with graph(self._forward):
                outputs, self._structure = tree_flatten(function(*args))
            self._seeds = [torch.zeros_like(x) for x in outputs]
            self.is_differentiable = [x.requires_grad for x in outputs]
            self._gradients: list[Tensor | None] = []
            if any(self.is_differentiable):
                with graph(self._backward):
                    self._gradients = self._gradients_of(outputs, self._seeds)
        self._outputs = [x.detach() for x in outputs]

    def _gradients_of(self, outputs: list[Tensor], seeds: list[Tensor]) -> list[Tensor | None]:
        inputs = [*self._arguments, *self._parameters]
        roots, leaves = (
            [pair for pair in zip(outputs, seeds) if pair[0].requires_grad],
            [x for x in inputs if x.requires_grad],
        )
        if not roots:
            return []
        found = iter(
            torch.autograd.grad([x for x, _ in roots], leaves, [x for _, x in roots], allow_unused=self._allow_unused)
        )
        return [next(found) if x.requires_grad else None for x in inputs]

    def __call__(self, *args: Any) -> Any:
        given = tree_leaves(args)
        found, wanted = ([(x.shape, x.dtype) for x in each] for each in (given, self._arguments))
        if found != wanted:
            raise RuntimeError(f"A graphed callable was captured for the arguments {wanted}, but was given {found}.")
        if torch.is_grad_enabled() and any(x.requires_grad > y.requires_grad for x, y in zip(given, self._arguments)):
            raise RuntimeError("An argument of a graphed callable requires a gradient, but its sample did not.")
        return tree_unflatten(list(_Node.apply(self, *given, *self._parameters)), self._structure)

    def forward(self, given: Sequence[Tensor]) -> tuple[Tensor | None, ...]:
        for mine, theirs in zip(self._arguments, given):
            mine.data.copy_(theirs)
        self.calls += 1
        self._forward.replay()
        return _copies(self._outputs)

    def backward(self, seeds: Sequence[Tensor]) -> tuple[Tensor | None, ...]:
        for mine, theirs, is_used in zip(self._seeds, seeds, self.is_differentiable):
            if is_used:
                mine.copy_(theirs)
        self._backward.replay()
        return _copies(self._gradients)


class _Node(torch.autograd.Function):
    """Takes a module's parameters too, so that autograd gives them their gradients."""

    @staticmethod
    def forward(ctx: Any, passes: _Passes, *given: Tensor) -> tuple[Tensor | None, ...]:
        outputs = passes.forward(given)
        ctx.passes, ctx.call = passes, passes.calls
        ctx.mark_non_differentiable(*(x for x, is_used in zip(outputs, passes.is_differentiable) if not is_used))
        return outputs

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *seeds: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.call != ctx.passes.calls:
            raise RuntimeError(
                "A graphed callable was called again before this backward pass, which overwrote what the pass needs. "
                "Make one graphed callable for each call in a step."
            )
        return None, *ctx.passes.backward(seeds)
