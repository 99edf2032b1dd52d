"""Matrix products of views: tiled when they are large, as a reduction when they are thin or tiny."""

from __future__ import annotations

from collections.abc import Sequence

from torch_keel import lang as k
from torch_keel.kernels.gemm.formats import Elements, Format
from torch_keel.kernels.gemm.operands import Matrix
from torch_keel.kernels.gemm.packed import FEW_TOKENS, Packed, expand
from torch_keel.kernels.gemm.product import product
from torch_keel.kernels.gemm.tiles import uses_tensor_cores
from torch_keel.kernels.general.coordinates import pieces
from torch_keel.kernels.general.elementwise import contiguous, elementwise
from torch_keel.kernels.general.functions import Function
from torch_keel.kernels.general.reduce import reduce
from torch_keel.kernels.general.reducers import Sum
from torch_keel.lang import Value
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View, dense_strides

_THIN = 2  # rows or columns; so few are bound by memory, and a tile would be nearly empty
_TINY = 64  # results in one matrix
_LARGE_LAYER, _LARGE_SIDE = 2**22, 1024  # weights, and rows or columns of them
_WORTH_SPLITTING = 512  # rows, columns and depth
# Each tile of tokens decodes the weights again. From so many, tensor cores are quicker if some rows are decoded into
# scratch first. That takes a few times the input's memory.
_WORTH_EXPANDING, _EXPANDED_A_TOKEN = 512, 4


def _times(a: Value, b: Value) -> Value:
    return a * b


def _is_few_tokens(rows: int, weights: View) -> bool:
    """Whether it is a few rows times a large layer of halves, which is bound by memory as a packed one is."""
    if weights.element not in (k.float16, k.bfloat16) or not _THIN < rows <= FEW_TOKENS:
        return False
    return weights.numel >= _LARGE_LAYER and min(weights.shape) >= _LARGE_SIDE and weights.has_width(8)


def multiply(
    plan: Plan,
    outputs: Sequence[View],
    a: View,
    b: View,
    finish: Function | None = None,
    extras: Sequence[object] = (),
    depth_axes: int = 1,
) -> None:
    """outputs[..., m, n] = finish(a[..., m, :] . b[..., n, :], *extras). The operands have one element type.

    Their batch axes are broadcast to the outputs', and their last `depth_axes` are summed over.
    """
    *batch, rows, columns = shape = outputs[0].shape
    inner = a.shape[-depth_axes:]
    a, b = a.expand((*batch, rows, *inner)), b.expand((*batch, columns, *inner))
    if not batch and depth_axes == 1 and _is_few_tokens(rows, b):
        sides = Matrix.of(a, 0, 1, along_depth=True), Packed(Elements.of(b))
        product(plan, outputs, (0, 1), *sides, inner[0], finish, extras)
        return
    if min(rows, columns) > _THIN and rows * columns > _TINY:
        left, right = (Matrix.of(x, len(batch), 1) for x in (a, b))
        product(
            plan, outputs, (len(batch), 1), left, right, a.numel // max(1, outputs[0].numel // columns), finish, extras
        )
        return
    pair = [a.unsqueeze(len(batch) + 1).expand(shape + inner), b.unsqueeze(len(batch)).expand(shape + inner)]
    per_result = [x.expand(shape) if isinstance(x, View) else x for x in extras]
    axes = range(len(shape), len(shape) + depth_axes)
    # The larger operand goes first: the reduction follows its layout.
    reduce(plan, Sum(a.element.type), outputs, pair[:: 1 if rows > columns else -1], axes, _times, finish, per_result)
    for output in outputs:
        plan.overwrote(output)


def multiply_packed(
    plan: Plan, out: View, x: View, weights: Format, finish: Function | None = None, extras: Sequence[object] = ()
) -> View:
    """out[m, n] = finish(x[m, :] . weights[n, :], *extras)."""
    (tokens, depth), rows = x.shape, out.shape[1]
    if not depth:  # past the end a decoder reads its last run again, and here there is none
        multiply(plan, [out], x, plan.empty((rows, 0), x.element), finish, extras)
        return out
    if tokens < _WORTH_EXPANDING or not uses_tensor_cores(plan.target, x.element):
        left = Matrix.of(contiguous(plan, x), 0, 1, along_depth=True)
        product(plan, [out], (0, 1), left, Packed(weights), depth, finish, extras)
        return out
    most = _EXPANDED_A_TOKEN * tokens // _WORTH_EXPANDING * _WORTH_EXPANDING
    scratch = plan.empty((min(rows, most), depth), x.element)
    for top, count in pieces(rows, most):
        expand(plan, part := scratch.narrow(0, 0, count), weights, top)
        mine = [e.expand(out.shape).narrow(1, top, count) if isinstance(e, View) else e for e in extras]
        multiply(plan, [out.narrow(1, top, count)], x, part, finish, mine)
    return out


def scaled_sum(total: Value, alpha: Value | None, addend: Value | None, beta: Value | None) -> Value:
    total = total if alpha is None else total * alpha
    if addend is None:
        return total
    addend = k.cast(addend, total.type)
    return total + (addend if beta is None else addend * beta)


def _parts(x: Value) -> tuple[Value, Value, Value]:
    high = k.rounded(x, k.bfloat16)
    return high, high, k.where(k.isinf(high), 0.0, x - high)


def split_in_three(plan: Plan, parts: View, x: View, low_at: int) -> None:
    """Along the first axis of `parts`, the leading bits twice, and the next ones once: at 1 or 2, by the operand."""
    elementwise(plan, _parts, [parts.select(0, i) for i in (0, 3 - low_at, low_at)], [x])


def _in_three_parts(plan: Plan, x: View, low_at: int) -> View:
    """[..., row, 3, depth] in bfloat16."""
    shape, n = (*x.shape[:-1], 3, x.shape[-1]), x.ndim
    order = None if x.strides[-1] <= x.strides[-2] else [*range(n - 2), n - 1, n, n - 2]
    parts = plan.empty(shape, k.bfloat16, dense_strides(shape, order))
    split_in_three(plan, parts.movedim(-2, 0), x, low_at)
    return parts


def may_split(plan: Plan, out: View, a: View) -> bool:
    large = min(*out.shape[-2:], a.shape[-1]) >= _WORTH_SPLITTING
    return large and a.element is k.float32 and uses_tensor_cores(plan.target, k.bfloat16)


def matmul(
    plan: Plan,
    out: View,
    a: View,
    b: View,
    alpha: complex | k.Late = 1,
    addend: View | None = None,
    beta: complex | k.Late = 1,
    split: bool = False,
) -> View:
    """out = alpha * a @ b + beta * addend, with batch axes broadcast. The addend may be `out` itself.

    With `split`, float32 becomes three bfloat16 products, which keep about 16 bits and run on tensor cores.
    """

    def factor(number: complex | k.Late) -> k.Scalar | None:
        return None if not isinstance(number, k.Late) and number == 1 else k.Scalar(number, a.element.type)

    operands = (_in_three_parts(plan, a, 1), _in_three_parts(plan, b.transpose(), 2)) if split else (a, b.transpose())
    multiply(plan, [out], *operands, scaled_sum, (factor(alpha), addend, factor(beta)), depth_axes=1 + split)
    return out
