"""The kernels that fusion can add work to. Each ends with a function, its tail; some begin with one, their head."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch_keel.compile.formulas import Body, Formula
from torch_keel.compile.jobs import Job, views_in
from torch_keel.kernels.gemm import product
from torch_keel.kernels.general import normalize
from torch_keel.kernels.general.elementwise import elementwise
from torch_keel.kernels.general.reduce import fold, reduce
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View

_MOST_TERMS = 96  # about half of them only round
_MOST_INPUTS = 48  # views and numbers
# A product keeps few invocations at work, so a heavy tail, such as dropout, is quicker as a launch of its own once the
# results are so many that a launch's fixed cost no longer counts.
_LARGE_PRODUCT, _LIGHT_TAIL = 2**20, 24


class Kind(NamedTuple):
    """The names of a builder's parameters, and what a kernel can take on before it is short of registers or time."""

    function: str
    operands: str | None  # the tail's own
    has_head: bool
    most_views: int
    most_cost: float


MAP = Kind("function", "inputs", False, 16, 1280)
_ROWS = Kind("final", None, True, 7, 128)
_KINDS: dict[Any, Kind] = {
    elementwise: MAP,
    reduce: Kind("finish", "args", True, 10, 256),
    fold: Kind("finish", "finish_args", False, 8, 256),
    product: Kind("finish", "extras", False, 6, 128),
    normalize.in_one_launch: _ROWS,
}


def _all(*values: Any) -> tuple[Any, ...]:
    return values


def _first(value: Any, *_: Any) -> Any:
    return value


@dataclass(frozen=True)
class _Headed:
    """Called with the head's inputs, `skipped` inputs of the tail, and perhaps statistics."""

    function: Callable[..., Any]
    head: Formula
    skipped: int = 0
    is_tail: bool = False

    def __call__(self, *values: Any) -> Any:
        mine, end = self.head.inputs, self.head.inputs + self.skipped
        return self.function(*self.head(*values[:mine]), *values[end:], *(values[mine:end] if self.is_tail else ()))


def _distinct(x: Any) -> int:
    is_memory = isinstance(x, View) and x.slot >= 0
    return math.prod(size for size, stride in zip(x.shape, x.strides) if stride) if is_memory else 0


@dataclass(frozen=True)
class Anchor:
    job: Job  # which it began as
    kind: Kind
    head: Body | None
    tail: Body
    others: frozenset[int]  # the buffers that it touches by itself, such as a product's operands

    @classmethod
    def of(cls, job: Job) -> Anchor | None:
        kind, given = _KINDS.get(job.builder), job.arguments
        if kind is None or not given["outputs"]:
            return None
        shape = given["outputs"][0].shape

        def spread(operands: Any, shape: Any, by_row: bool = False) -> list[Any]:
            return [(x.view(*shape) if by_row else x.expand(shape)) if isinstance(x, View) else x for x in operands]

        outputs, operands = (
            spread(x, shape, job.builder is reduce) for x in (given["outputs"], given.get(kind.operands, ()))
        )
        cost = given["cost"] if kind is MAP else 0
        tail = Body.calling(given[kind.function] or _all, outputs, operands, cost, led=kind is not MAP)
        head = Body.passing(spread(given["inputs"], given["inputs"][0].shape)) if kind.has_head else None
        if views_in([x for x in (*tail.inputs, *(head.inputs if head else ())) if not isinstance(x, View)]):
            return None  # the function reaches into memory by itself
        rest = [x for name, x in given.items() if name not in ("outputs", "inputs", kind.operands)]
        return cls(job, kind, head, tail, frozenset(view.slot for view in views_in(rest)))

    @property
    def loads(self) -> list[View]:
        return [view for body in (self.head, self.tail) if body for view in body.loads if view.slot >= 0]

    @property
    def is_within_bounds(self) -> bool:
        bodies = [body for body in (self.head, self.tail) if body]
        is_large_product = self.job.builder is product and self.tail.outputs[0].numel >= _LARGE_PRODUCT
        return (
            len(self.loads) + len(self.tail.outputs) <= self.kind.most_views
            and sum(body.cost for body in bodies) <= (_LIGHT_TAIL if is_large_product else self.kind.most_cost)
            and sum(len(body.terms) for body in bodies) <= _MOST_TERMS
            and sum(len(body.inputs) for body in bodies) <= _MOST_INPUTS
            and (self.head is None or any(map(_distinct, self.head.inputs)))
        )

    def build(self, plan: Plan) -> None:
        kind, tail = self.kind, self.tail
        given = self.job.arguments | {"outputs": list(tail.outputs), kind.function: tail.formula}
        if kind.operands:
            given[kind.operands] = list(tail.inputs)
        if kind is MAP:
            given["cost"] = tail.cost
        elif "cost" in given and self.head:
            given["cost"] += self.head.cost
        if self.head:
            # The kernel follows the layout of its first input.
            sizes = [_distinct(x) for x in self.head.inputs]
            head = self.head.led_by(sizes.index(max(sizes)))
            if kind is _ROWS:
                self._build_rows(plan, head)
                return
            given |= {"inputs": list(head.inputs), "prepare": _Headed(given["prepare"] or _first, head.formula)}
        builder: Any = self.job.builder
        call = inspect.BoundArguments(inspect.signature(builder), {"plan": plan, **given})  # type: ignore[arg-type]
        builder(*call.args, **call.kwargs)

    def _build_rows(self, plan: Plan, head: Body) -> None:
        given, tail = self.job.arguments, self.tail
        stages = [s._replace(prepare=_Headed(s.prepare, head.formula, len(tail.inputs))) for s in given["stages"]]
        final = _Headed(tail.formula, head.formula, len(tail.inputs), is_tail=True)
        normalize.normalize(plan, stages, final, tail.outputs, [*head.inputs, *tail.inputs], given["axes"])
