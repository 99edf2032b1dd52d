"""Ops on lists of tensors, each in one launch or a few, from the expressions of the ops on one tensor."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from torch_keel import lang as k
from torch_keel.bridge import ask_cpu, overlap, registry, tensors
from torch_keel.bridge.dtypes import element_of
from torch_keel.bridge.layouts import broadcast
from torch_keel.bridge.planning import operation
from torch_keel.kernels.general.elementwise import as_bits
from torch_keel.kernels.general.lists import Request, elementwise_many, reduce_many
from torch_keel.kernels.general.reducers import Extreme, Sum
from torch_keel.lang import maths
from torch_keel.ops.elementwise import definitions
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View

_NAMES = (
    "abs acos add addcdiv addcmul asin atan ceil clamp_max clamp_min cos cosh div erf erfc exp expm1 floor frac lerp "
    "lgamma log log10 log1p log2 maximum minimum mul neg pow reciprocal round rsqrt sigmoid sign sin sinh sqrt sub tan "
    "tanh trunc"
).split()
_ALIASES = {"maximum": "clamp_min", "minimum": "clamp_max"}  # these take numbers too

ON_ONE_TENSOR: dict[str, OpOverload] = {}  # by a foreach op's name, the elementwise op that it applies


def _register(name: str, planner: Any, late: Sequence[Any] = (), suits: Callable[..., bool] | None = None) -> None:
    """Registers an op on lists that runs as one plan.

    Lists that do not suit that go to PyTorch's own version, which loops over the tensors and raises for bad lists.
    """
    schema = registry.find(name)._schema  # type: ignore[union-attr]
    together, one_by_one = operation(planner, name, late), tensors.cpu_kernel(name)
    lists = [i for i, each in enumerate(schema.arguments) if str(each.type).startswith("List")]
    read = [i for i, each in enumerate(schema.arguments) if i and str(each.type) == "List[Tensor]"]
    lone = [i for i, each in enumerate(schema.arguments) if str(each.type) == "Tensor"]

    def kernel(*args: Any, **kwargs: Any) -> Any:
        first = args[lists[0]]
        fits = first and all(len(args[i]) == len(first) for i in lists) and not any(args[i].dim() for i in lone)
        if fits and schema.is_mutable:
            fits = not overlap.entangled([first], [*(args[i] for i in read), *([args[i]] * 2 for i in lone)])
        if not fits or (suits and not suits(*args, **kwargs)):
            return one_by_one(*args, **kwargs)
        try:
            results = together(*args, **kwargs)
        except RuntimeError:
            if len({x.device for i in (lists[0], *read) for x in args[i]}) == 1 and tensors.is_ours(first[0]):
                raise
            return one_by_one(*args, **kwargs)
        if schema.is_mutable:
            torch._C._increment_version(first)  # PyTorch does this itself only for ops that write single tensors
        return results

    registry.register(name, kernel)
    if isinstance(planner, functools.partial):
        ON_ONE_TENSOR[name] = planner.args[0]


def _plan(op: OpOverload, plan: Plan, /, *args: Any, **kwargs: Any) -> list[View] | None:
    requests, numbers = [], {}  # type: ignore[var-annotated]
    for row in range(len(next(x for x in args if isinstance(x, list)))):
        call = definitions.bind(op, *(x[row] if isinstance(x, list) else x for x in args), **kwargs)
        inputs = [
            x if isinstance(x, View) else numbers.setdefault((call.function, x.value.source), x) for x in call.inputs
        ]
        requests.append(Request(call.function, definitions.outputs_for(plan, op, call), inputs, call.cost))
    elementwise_many(plan, requests)
    return None if op._schema.is_mutable else [job.outputs[0] for job in requests]


def _for_one(packet: str, op: OpOverload) -> OpOverload | None:
    """The overload that does to one tensor what a foreach op does to each."""
    wanted = [str(each.type).removeprefix("List[").rstrip("]") for each in op._schema.arguments]
    for _, candidate in definitions.overloads(packet):
        given, rest = candidate._schema.arguments[: len(wanted)], candidate._schema.arguments[len(wanted) :]
        if [str(each.type) for each in given] == wanted and all(each.has_default_value() for each in rest):
            return candidate
    return None


for _base in _NAMES:
    for _suffix in ("", "_"):
        for _name, _op in definitions.overloads(f"_foreach_{_base}{_suffix}"):
            if _single := _for_one(_ALIASES.get(_base, _base) + _suffix, _op):
                _kinds = [(i, each.name, str(each.type)) for i, each in enumerate(_op._schema.arguments)]
                _late = [key for *keys, kind in _kinds if kind != "List[Tensor]" for key in keys]
                _register(_name, functools.partial(_plan, _single), _late)


def _same(x: Any) -> Any:
    return x


def _copy(plan: Plan, targets: list[View], sources: list[View], non_blocking: bool = False) -> None:
    requests = []
    for target, source in zip(targets, sources):
        overlap.refuse_self_overlap(target)
        if broadcast(target.shape, source.shape) != target.shape:
            raise RuntimeError(f"_foreach_copy_: cannot copy shape {list(source.shape)} to {list(target.shape)}")
        pair = [target, source.expand(target.shape)]
        target, source = map(as_bits, pair) if target.element is source.element else pair
        requests.append(Request(_same, [target], [source]))
    elementwise_many(plan, requests)


def _zero(plan: Plan, targets: list[View]) -> None:
    elementwise_many(plan, [Request(_same, [as_bits(target)], [k.Const(0)]) for target in targets])


def _square(x: Any) -> Any:
    return x.real * x.real + x.imag * x.imag if x.type.is_complex else x * x


def _norm(plan: Plan, views: list[View], order: float = 2, dtype: torch.dtype | None = None) -> list[View]:
    examples = {view.element: view for view in views}
    results = {
        element: element_of(ask_cpu.on_stand_ins(torch.linalg.vector_norm, view, dtype=dtype).dtype)
        for element, view in examples.items()
    }
    outputs = [plan.empty((), results[view.element]) for view in views]
    for type_ in (k.f32, k.f64):
        mine = [pair for pair in zip(outputs, views) if pair[0].element.type is type_]
        reducer = Extreme(type_, True) if order == math.inf else Sum(type_)
        ends = (_square, maths.sqrt) if order == 2 else (maths.absolute, _same)
        reduce_many(plan, reducer, [output for output, _ in mine], [view for _, view in mine], *ends)
    return outputs


def _is_usual_norm(xs: list[Tensor], order: Any = 2, dtype: torch.dtype | None = None) -> bool:
    widened = dtype in (torch.float64, torch.complex128)
    return not widened and (order in (1, 2) or (order == math.inf and all(x.numel() for x in xs)))


_register("_foreach_copy_", _copy)
_register("_foreach_zero_", _zero)
_register("_foreach_norm.Scalar", _norm, suits=_is_usual_norm)
