"""Matrix products."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from torch_keel import lang as k
from torch_keel.bridge import ask_cpu, registry
from torch_keel.bridge.layouts import broadcast
from torch_keel.bridge.planning import operation
from torch_keel.bridge.registry import direct
from torch_keel.kernels.gemm.matmul import matmul, may_split, multiply, scaled_sum
from torch_keel.kernels.general.elementwise import elementwise
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View

aten = torch.ops.aten
# All of PyTorch's ways to relax float32 products end in this one setting.
precision = functools.partial(torch._C._get_fp32_precision_getter, "cuda", "matmul")


def is_relaxed() -> bool:
    return bool(precision() == "tf32")


def product_op(name: str) -> Callable[[Any], Any]:
    """PyTorch hands these ops their lazy conjugates unresolved, as BLAS can take them."""

    def decorate(planner: Any) -> Any:
        run = operation(planner, name, state=precision)

        def kernel(*operands: torch.Tensor, **factors: Any) -> Any:
            if operands[-1].is_complex():
                operands = tuple(x.resolve_conj().resolve_neg() for x in operands)
            return run(*operands, **factors)

        registry.register(name, kernel)
        return planner

    return decorate


def _check(op: Any, *views: View, **factors: Any) -> None:
    """The CPU's errors for ranks and dtypes. The usual case, with nothing to report, skips the question."""
    *_, a, b = views
    rank = {aten.mm: 2, aten.addmm: 2, aten.bmm: 3, aten.baddbmm: 3}.get(op)
    usual = a.ndim == b.ndim == rank and a.element.type.is_float and not factors
    if not usual or any(view.element is not a.element for view in views):
        ask_cpu.on_stand_ins(op, *views, **factors)
    if a.element is k.bool8:
        raise NotImplementedError(f"{op.__name__}: not implemented for 'Bool'")


def _result(plan: Plan, a: View, b: View) -> View:
    if a.ndim == 2 and a.shape[1] != b.shape[0]:
        shapes = " and ".join("x".join(map(str, view.shape)) for view in (a, b))
        raise RuntimeError(f"mat1 and mat2 shapes cannot be multiplied ({shapes})")
    if a.ndim == 3 and b.shape[:2] != (a.shape[0], a.shape[2]):
        raise RuntimeError(
            f"Expected size for first two dimensions of batch2 tensor to be: {[a.shape[0], a.shape[2]]} "
            f"but got: {list(b.shape[:2])}."
        )
    return plan.empty((*a.shape[:-1], b.shape[-1]), a.element)


def _addend(addend: View, shape: tuple[int, ...], beta: Any) -> View | None:
    if broadcast(addend.shape, shape) != shape:
        raise RuntimeError(f"The input of shape {list(addend.shape)} cannot be expanded to the result's {list(shape)}")
    return None if beta == 0 else addend.expand(shape)  # with beta 0, NaN in it is ignored


def relaxed(plan: Plan, out: View, a: View) -> bool:
    return is_relaxed() and may_split(plan, out, a)


def _register(plain: Any, with_addend: Any) -> None:
    @product_op(plain.__name__)
    def alone(plan: Plan, a: View, b: View) -> View:
        _check(plain, a, b)
        out = _result(plan, a, b)
        return matmul(plan, out, a, b, split=relaxed(plan, out, a))

    @product_op(with_addend.__name__)
    def added(plan: Plan, addend: View, a: View, b: View, **factors: Any) -> View:
        _check(with_addend, addend, a, b, **factors)
        out, beta = _result(plan, a, b), factors.get("beta", 1)
        return matmul(
            plan, out, a, b, factors.get("alpha", 1), _addend(addend, out.shape, beta), beta, relaxed(plan, out, a)
        )


_register(aten.mm, aten.addmm)
_register(aten.bmm, aten.baddbmm)


@product_op("addbmm")
def addbmm(plan: Plan, addend: View, a: View, b: View, *, beta: Any = 1, alpha: Any = 1) -> View:
    _check(aten.addbmm, addend, a, b, beta=beta, alpha=alpha)
    if b.shape[:2] != (a.shape[0], a.shape[2]):
        raise RuntimeError(f"addbmm: incompatible batches of matrices, {list(a.shape)} and {list(b.shape)}")
    out, type_ = plan.empty((a.shape[1], b.shape[2]), a.element), a.element.type
    extras = (k.Scalar(alpha, type_), _addend(addend, out.shape, beta), k.Scalar(beta, type_))
    multiply(plan, [out], a.permute((1, 0, 2)), b.permute((2, 0, 1)), scaled_sum, extras, depth_axes=2)
    return out


def _matrix_vector(plan: Plan, a: View, b: View, alpha: Any = 1, addend: View | None = None, beta: Any = 1) -> View:
    if a.shape[1] != b.shape[0]:
        raise RuntimeError(f"size mismatch, got mat ({a.shape[0]}x{a.shape[1]}), vec ({b.shape[0]})")
    out = plan.empty(a.shape[:1], a.element)
    addend = addend and _addend(addend, out.shape, beta)
    matmul(plan, out.unsqueeze(1), a, b.unsqueeze(1), alpha, addend and addend.unsqueeze(1), beta)
    return out


@product_op("mv")
def mv(plan: Plan, a: View, b: View) -> View:
    _check(aten.mv, a, b)
    return _matrix_vector(plan, a, b)


@product_op("addmv")
def addmv(plan: Plan, addend: View, a: View, b: View, *, beta: Any = 1, alpha: Any = 1) -> View:
    _check(aten.addmv, addend, a, b, beta=beta, alpha=alpha)
    return _matrix_vector(plan, a, b, alpha, addend, beta)


def _inner(plan: Plan, a: View, b: View) -> View:
    if a.shape != b.shape:
        raise RuntimeError(f"inconsistent tensor size, expected tensors {list(a.shape)} and {list(b.shape)} to agree")
    out = plan.empty((), a.element)
    multiply(plan, [out.view(1, 1)], a.unsqueeze(0), b.unsqueeze(0))
    return out


@product_op("dot")
def dot(plan: Plan, a: View, b: View) -> View:
    _check(aten.dot, a, b)
    return _inner(plan, a, b)


@product_op("vdot")
def vdot(plan: Plan, a: View, b: View) -> View:
    _check(aten.vdot, a, b)
    if a.element.type.is_complex:
        source, a = a, plan.empty(a.shape, a.element)
        elementwise(plan, k.conj, [a], [source])
    return _inner(plan, a, b)


_generic_addr = torch.library.get_kernel("aten::addr", "PrivateUse1").call_boxed


@direct("addr")
def addr(*operands: torch.Tensor, **factors: Any) -> torch.Tensor:
    """PyTorch's version for other devices takes factors that the dtype cannot hold, where the CPU's refuses them."""
    if factors:
        aten.addr.default(*(torch.ones((1,) * x.ndim, dtype=x.dtype, device="cpu") for x in operands), **factors)
    return _generic_addr(torch._C.DispatchKeySet(torch._C.DispatchKey.PrivateUse1), *operands, **factors)


@direct("_addmm_activation")
def addmm_activation(*operands: torch.Tensor, use_gelu: bool = False, **factors: Any) -> torch.Tensor:
    result = aten.addmm(*operands, **factors)
    return torch.nn.functional.gelu(result) if use_gelu else result.relu_()  # type: ignore[no-any-return]
