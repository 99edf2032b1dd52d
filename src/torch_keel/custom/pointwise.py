"""What `torch.keel.elementwise` makes of a function. It shares the kernel of Keel's elementwise ops, and so fuses."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_keel import lang as k
from torch_keel.bridge import tensors
from torch_keel.bridge.dtypes import DTYPES, element_of
from torch_keel.bridge.layouts import broadcast, elementwise_strides
from torch_keel.bridge.planning import operation
from torch_keel.custom import library, tracing
from torch_keel.custom.authored import Authored
from torch_keel.custom.library import NUMBERS
from torch_keel.kernels.general.elementwise import elementwise
from torch_keel.lang.arguments import flatten
from torch_keel.lang.kernel import record
from torch_keel.lang.target import Lowering
from torch_keel.lang.trace import current
from torch_keel.language._state import State, mistake
from torch_keel.language._state import tracing as tracing_with
from torch_keel.language._values import Value, alike
from torch_keel.language._work import Work
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View

_MOST_ARGUMENTS = 64
_ANY_DEVICE = k.Target(features=frozenset({"float64"}))

# All that promotion asks of an operand: a tensor's dtype and whether it has axes, or the type of a number.
Kind = tuple[torch.dtype, bool] | type


@dataclass(frozen=True)
class _Function:
    """The author's function, as one of loaded elements. Conditions stay conditions, and the rest are promoted."""

    function: Callable[..., Any]
    common: k.Element
    is_examination: bool = False

    def __call__(self, *inputs: k.Value) -> Any:
        return self.traced(inputs)[0]

    def traced(self, inputs: Sequence[k.Value]) -> tuple[Any, list[torch.dtype | None]]:
        """A value or a tuple of them, and the dtype of each that came straight from `Value.to`."""
        with tracing_with(State(tracing.real_type([self.common]), self.is_examination)):
            results = self.function(*(Value(x if x.type is k.boolean else k.cast(x, self.common.type)) for x in inputs))
            is_many = isinstance(results, list | tuple)
            listed = results if is_many else [results]
            if not listed or not all(isinstance(x, Value | int | float | complex) for x in listed):
                message = f"an elementwise function must return a value, or a tuple of values, not {results!r}"
                raise mistake(message, tracing.first_line(self.function))
            nodes = tuple(alike(x)[0] for x in listed)
            return nodes if is_many else nodes[0], [getattr(x, "_stated", None) for x in listed]


class _Examination(NamedTuple):
    """What a function gives for operands of some kinds."""

    common: k.Element
    results: list[torch.dtype]
    is_many: bool
    cost: int


def _promoted(kinds: Sequence[Kind]) -> torch.dtype:
    """As PyTorch: a tensor with no axes counts only if it is of a higher sort than those with axes, and so a number."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        result: Any = None
        for has_axes in (True, False):
            if dtypes := [each[0] for each in kinds if isinstance(each, tuple) and each[1] is has_axes]:
                dtype = functools.reduce(torch.promote_types, dtypes)
                dtype = (
                    dtype if result is None else torch.result_type(result, torch.empty((), dtype=dtype, device="cpu"))
                )
                result = torch.empty(1, dtype=dtype, device="cpu")
        for number in (each for each in kinds if isinstance(each, type)):
            result = torch.empty(1, dtype=torch.result_type(result, number(1)), device="cpu")
    return result.dtype  # type: ignore[no-any-return]


@functools.lru_cache(1024)
def _examine(function: Callable[..., Any], kinds: tuple[Kind, ...], default: torch.dtype) -> _Examination:
    inspect.signature(function).bind(*kinds)
    common, found = element_of(_promoted(kinds)), []

    def dtype_of(type_: k.Type) -> torch.dtype:
        if type_ is common.type or (type_ is common.type.real and common.part):
            return DTYPES[common if type_ is common.type else common.part or common]
        return default if type_.is_float and not common.type.real.is_float else DTYPES[k.holder(type_)]

    def examined(*inputs: k.Value) -> None:
        results, stated = _Function(function, common, is_examination=True).traced(inputs)
        is_many = isinstance(results, tuple)
        dtypes = [dtype or dtype_of(x.type) for x, dtype in zip(results if is_many else [results], stated)]
        found.append(_Examination(common, dtypes, is_many, Work.of(current().function.body, {}).cost))

    signature = flatten([k.Scalar(0, _type_of(kind, common)) for kind in kinds], [])
    record(examined, signature, {}, 1, _ANY_DEVICE, Lowering())
    return found[0]


def _type_of(kind: Kind, common: k.Element) -> k.Type:
    return k.boolean if kind is bool or (isinstance(kind, tuple) and kind[0] is torch.bool) else common.type


class Elementwise(Authored):
    """Call it with tensors and numbers."""

    def __init__(self, function: Callable[..., Any], backward: Callable[..., Any] | None) -> None:
        super().__init__(function, "elementwise")
        self._backward: Elementwise | None = (
            backward if backward is None or isinstance(backward, Elementwise) else Elementwise(backward, None)
        )
        # With the suffix, no ATen op of the same name is taken for its fallback.
        self.run = operation(self._plan, f"{self._name}.own", range(_MOST_ARGUMENTS))
        self._places: dict[tuple[type, ...], list[int]] = {}  # of the tensors, by types of arguments that are plain

    def __call__(self, *args: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return call_in_graph(self._key, *args)
        self._outside.require_unchanged()
        if library.ordinary_storages(args, self._places.get((*map(type, args),), ())):
            return self.run(*args)
        return self._call_with_care(args)

    def _call_with_care(self, args: Sequence[Any]) -> Any:
        if any(isinstance(x, Value) for x in args):  # another kernel calls it as a helper
            return self._function(*args)
        for place, x in enumerate(args):
            if not isinstance(x, Tensor) and type(x) not in NUMBERS or place >= _MOST_ARGUMENTS:
                raise TypeError(f"{self._name}: takes up to {_MOST_ARGUMENTS} tensors and Python numbers, not {x!r}")
        given = [x for x in args if isinstance(x, Tensor)]
        library.device_index(self._name, [x for x in given if x.ndim or not x.is_cpu])
        if any(each.is_floating_point or each.is_complex for each in self.examined(args).results):
            if self._backward and tensors.are_recorded(*given):
                return _Differentiable.apply(self, *args)
            library.refuse_gradients(self._name, args, "Give torch.keel.elementwise a `backward` function")
        args = [x.clone() if isinstance(x, Tensor) and library.is_lazy(x) else x for x in args]
        if all(type(x) in tensors.PLAIN for x in given) and not library.is_watched():
            self._places[(*map(type, args),)] = [place for place, x in enumerate(args) if isinstance(x, Tensor)]
            return self.run(*args)
        results = library.elementwise(self, args)
        return tuple(results) if self.examined(args).is_many else results[0]

    def examined(self, args: Sequence[Any]) -> _Examination:
        kinds = [(x.dtype, x.ndim > 0) if isinstance(x, Tensor) else NUMBERS[type(x)] for x in args]
        return _examine(self._function, tuple(kinds), torch.get_default_dtype())

    def _plan(self, plan: Plan, *args: Any) -> Any:
        def kind_of(x: Any) -> Kind:
            if isinstance(x, View):
                return DTYPES[x.element], x.ndim > 0
            return (x.kind, False) if isinstance(x.kind, torch.dtype) else x.kind

        kinds = tuple(map(kind_of, args))
        common, dtypes, is_many, cost = _examine(self._function, kinds, torch.get_default_dtype())
        if not (views := [x for x in args if isinstance(x, View)]):
            library.device_index(self._name, [])
        shape = broadcast(*(view.shape for view in views))
        outputs = [plan.empty(shape, element_of(dtype), elementwise_strides(shape, views)) for dtype in dtypes]
        inputs = [x if isinstance(x, View) else k.Scalar(x, _type_of(kind, common)) for x, kind in zip(args, kinds)]
        elementwise(plan, _Function(self._function, common), outputs, inputs, cost)
        return tuple(outputs) if is_many else outputs[0]


class _Differentiable(torch.autograd.Function):
    """The author's `backward` takes each result's gradient and then the arguments, and gives the first arguments'."""

    @staticmethod
    def forward(ctx: Any, op: Elementwise, *args: Any) -> Any:
        ctx.op, ctx.numbers = op, [None if isinstance(x, Tensor) else x for x in args]
        ctx.save_for_backward(*(x for x in args if isinstance(x, Tensor)))
        return op(*args)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        saved = iter(ctx.saved_tensors)
        args = [next(saved) if x is None else x for x in ctx.numbers]
        found = ctx.op._backward(*grads, *args)
        found, needed = found if isinstance(found, tuple) else (found,), ctx.needs_input_grad[1:]
        if len(found) > len(args) or any(needed[len(found) :]):
            raise RuntimeError(
                f"{ctx.op._name}: its backward gives {len(found)} gradients. It must give one for each argument, "
                "up to the last that needs one"
            )
        # Autograd sums over the axes that were broadcast, and converts the dtype.
        return None, *(_for(x, found[place]) if needed[place] else None for place, x in enumerate(args))


def _for(x: Tensor, grad: Tensor) -> Tensor:
    return (grad if x.is_complex() else grad.real).to(x.device)


def call_in_graph(key: str, *args: Any) -> Any:
    """Dynamo puts this call into its graph. AOTAutograd then runs it on fake tensors, and records its ops."""
    return library.recall(key)._call_with_care(args)
