"""The ops of the bitsandbytes library. Those that it writes well in plain PyTorch are left to it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_keel import lang as k
from torch_keel.bridge import registry
from torch_keel.bridge.checks import expect_shape, require
from torch_keel.bridge.dtypes import element_of
from torch_keel.bridge.planning import operation
from torch_keel.bridge.registry import Kernel
from torch_keel.kernels.gemm import packed
from torch_keel.kernels.gemm.formats import NESTED_BLOCK, WIDEST_RUN, Codebook, Nested
from torch_keel.kernels.gemm.matmul import multiply_packed, scaled_sum
from torch_keel.kernels.general.coordinates import ceil_div
from torch_keel.kernels.general.elementwise import contiguous, generate, reshaped
from torch_keel.kernels.general.functions import Term
from torch_keel.kernels.general.reduce import fold
from torch_keel.kernels.general.reducers import Extreme
from torch_keel.lang import Buffer, QuickDivisor, Value, Values, maths
from torch_keel.ops.packed.products import FLOATS
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View

_BLOCKS = (32, 64, 128, 256, 512, 1024, 2048, 4096)
_BYTE_LEVELS = 256


def _op(name: str, with_out: bool = False) -> Callable[[Kernel], Kernel]:
    """The library's `out` forms take it last, and give nothing."""

    def decorate(function: Kernel) -> Kernel:
        def into(*args: Tensor) -> None:
            result = function(*args[:-1])
            require(args[-1].dtype == result.dtype, f"{name}: expected out of {result.dtype}, got {args[-1].dtype}")
            expect_shape(name, "out", args[-1], result.shape)
            args[-1].copy_(result)

        registry.register(f"bitsandbytes::{name}", function)
        if with_out:
            registry.register(f"bitsandbytes::{name}.out", into)
        return function

    return decorate


def _flat(plan: Plan, what: str, view: View, element: k.Element, count: int) -> Buffer:
    require(
        view.element is element and view.numel == count,
        f"{plan.name}: expected {what} to be {count} of {element}, but got {view.numel} of {view.element}",
    )
    return k.passed(contiguous(plan, view))


# Four bits


@functools.cache
def _levels(kind: str) -> k.Static:
    from bitsandbytes.functional import get_4bit_type

    require(kind in ("nf4", "fp4"), f"bitsandbytes: quant_type must be 'nf4' or 'fp4', but got {kind!r}")
    return k.Static(get_4bit_type(kind, device="cpu").tolist())


class _Weights(NamedTuple):
    """An op's arguments that describe four-bit weights."""

    codes: View
    scales: View
    block: int
    levels: str | View  # the format's name, or its table
    nested: Sequence[View] = ()

    def format(self, plan: Plan, rows: int, columns: int) -> Codebook:
        codes, count, block = contiguous(plan, self.codes), rows * columns, k.pinned(self.block)
        require(block in _BLOCKS, f"{plan.name}: the block size must be one of {_BLOCKS}, but got {block}")
        require(
            codes.numel == ceil_div(count, 2 * codes.element.size),
            f"{plan.name}: {count} weights cannot be packed in {codes.numel} of {codes.element}",
        )
        codes = View(codes.slot, k.uint8, (codes.span,), (1,), codes.offset, codes.misalignment)
        blocks, nested = ceil_div(count, block), None
        if self.nested:
            nested = Nested(
                _flat(plan, "absmax_8bit", self.nested[0], k.uint8, blocks),
                _flat(plan, "absmax_code", self.nested[1], k.float32, _BYTE_LEVELS),
                _flat(plan, "absmax_offset", self.nested[2], k.float32, 1),
            )
        scales = _flat(plan, "absmax", self.scales, k.float32, ceil_div(blocks, NESTED_BLOCK) if nested else blocks)
        given = self.levels
        levels = _levels(given) if isinstance(given, str) else _flat(plan, "code", given, k.float32, 16)
        width = k.widest(WIDEST_RUN, columns, 2 * (codes.offset + codes.misalignment))
        return Codebook(k.passed(codes), columns, levels, scales, k.Const(block), nested, k.Const(width))


def _plan_product(plan: Plan, x: View, shape: Sequence[int], bias: View | None, *described: Any) -> View:
    require(x.element in FLOATS, f"{plan.name}: expected float16, bfloat16 or float32, but got {x.element}")
    fits = len(shape) == 2 and x.ndim and x.shape[-1] == shape[1]
    require(fits, f"{plan.name}: an input of shape {list(x.shape)} does not suit weights of {list(shape)}")
    if bias:
        expect_shape(plan.name, "a bias", bias, shape[:1])
    out, tokens = plan.empty((*x.shape[:-1], shape[0]), x.element), math.prod(x.shape[:-1])
    weights, rows = _Weights(*described).format(plan, *shape), reshaped(plan, x, tokens, shape[1])
    multiply_packed(plan, out.view(tokens, shape[0]), rows, weights, scaled_sum, (None, bias, None))
    return out


def _plan_expansion(plan: Plan, shape: Sequence[int], dtype: torch.dtype, *described: Any) -> View:
    out = plan.empty(shape, element_of(dtype))
    packed.expand(plan, out.view(1, out.numel), _Weights(*described).format(plan, 1, out.numel))
    return out


_product = operation(_plan_product, "gemm_4bit")
_expansion = operation(_plan_expansion, "dequantize_4bit")


@_op("gemm_4bit")
def gemm_4bit(
    x: Tensor, codes: Tensor, shape: list[int], scales: Tensor, block: int, kind: str, bias: Tensor | None = None,
    *nested: Tensor | None,
) -> Tensor:  # fmt: skip
    given = [each for each in nested if each is not None]
    require(len(given) in (0, 3), "gemm_4bit: absmax_8bit, absmax_code and absmax_offset must be given together")
    result: Tensor = _product(x, shape, bias, codes, scales, block, kind, given)
    return result


@_op("gemv_4bit", with_out=True)
def gemv_4bit(x: Tensor, codes: Tensor, shape: list[int], scales: Tensor, levels: Tensor, block: int) -> Tensor:
    result: Tensor = _product(x, shape, None, codes, scales, block, levels)
    return result


@_op("dequantize_4bit", with_out=True)
def dequantize_4bit(
    codes: Tensor, scales: Tensor, block: int, kind: str, shape: list[int], dtype: torch.dtype
) -> Tensor:
    result: Tensor = _expansion(shape, dtype, codes, scales, block, kind)
    return result


# Bytes that name levels, as in nested scales and the state of optimizers


def _from_byte(at: Values, codes: Buffer, scales: Buffer, levels: Buffer, block: QuickDivisor) -> Value:
    return levels[codes[at[0]]] * scales[at[0] // block]


def _plan_from_bytes(plan: Plan, codes: View, scales: View, levels: View, block: int, dtype: torch.dtype) -> View:
    require(block > 0, f"{plan.name}: the block size must be positive, but got {block}")
    out, count = plan.empty(codes.shape, element_of(dtype)), codes.numel
    given = ("A", codes, k.uint8, count), ("absmax", scales, k.float32, ceil_div(count, block))
    buffers = [_flat(plan, *each) for each in (*given, ("code", levels, k.float32, _BYTE_LEVELS))]
    generate(plan, _from_byte, [out.view(count)], *buffers, k.Divisor(block))
    return out


def _size(at: Values, position: Value, x: Buffer, block: Value, count: Value) -> Term:
    return abs(x[k.least(at[0] * block + position, count - 1)]), True


def _to_byte(at: Values, x: Buffer, scales: Buffer, levels: Buffer, block: QuickDivisor) -> Value:
    """The nearest of the levels, which are in order."""
    scale, code = scales[at[0] // block], k.const(0, k.i32)
    wanted = k.where(scale > 0, maths.divide(x[at[0]], scale), 0.0)
    for bit in reversed(range(8)):
        above = code + (1 << bit)
        code = k.where((levels[above - 1] + levels[above]) * 0.5 < wanted, above, code)
    return code


def _plan_to_bytes(plan: Plan, x: View, levels: View, block: int) -> tuple[View, View]:
    require(block > 0 and x.element in FLOATS, f"{plan.name}: expected floats and a positive block size")
    codes, scales = plan.empty(x.shape, k.uint8), plan.empty((ceil_div(x.numel, block),), k.float32)
    table, x = _flat(plan, "code", levels, k.float32, _BYTE_LEVELS), contiguous(plan, x)
    fold(plan, Extreme(k.f32, True), [scales], block, _size, x, block, x.numel, adjacent=True)
    generate(plan, _to_byte, [codes.view(x.numel)], x, scales, table, k.Divisor(block), cost=60)
    return codes, scales


_op("dequantize_blockwise", with_out=True)(operation(_plan_from_bytes, "dequantize_blockwise"))
_op("quantize_blockwise")(operation(_plan_to_bytes, "quantize_blockwise"))


# int8


@_op("int8_linear_matmul", with_out=True)
def int8_linear_matmul(x: Tensor, weight: Tensor) -> Tensor:
    return torch._int_mm(x.flatten(0, -2) if x.dim() > 1 else x[None], weight.t()).view(*x.shape[:-1], len(weight))


@_op("int8_double_quant")
def int8_double_quant(x: Tensor, threshold: float = 0.0) -> tuple[Tensor | None, ...]:
    """By rows and by columns. Elements from the threshold up count as zeros."""
    by_rows, row_scales, outliers = torch.ops.bitsandbytes.int8_vectorwise_quant(x, threshold)
    x = (x.masked_fill(x.abs() >= threshold, 0) if threshold > 0 else x).flatten(0, -2)
    scales = x.abs().amax(0).float()
    return by_rows, (x.float() * 127 / scales).nan_to_num_(0).round_().to(torch.int8), row_scales, scales, outliers
