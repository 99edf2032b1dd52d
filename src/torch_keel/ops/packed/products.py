"""PyTorch's own products with packed weights, which torchao's formats call."""

from __future__ import annotations

import torch
from torch import Tensor

from torch_keel import lang as k
from torch_keel.bridge.checks import expect_shape, require
from torch_keel.bridge.dtypes import element_of
from torch_keel.bridge.planning import operation, planned
from torch_keel.bridge.registry import direct
from torch_keel.kernels.gemm.formats import WIDEST_RUN, Elements, Tiles, tile_place
from torch_keel.kernels.gemm.matmul import multiply_packed
from torch_keel.kernels.general.coordinates import Strided, ceil_div
from torch_keel.kernels.general.elementwise import contiguous, copy, generate
from torch_keel.lang import Value, Values
from torch_keel.ops.moving.eight_bits import FLOAT8, meaning_of
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View

FLOATS = (k.float16, k.bfloat16, k.float32)
_GROUPS = (32, 64, 128, 256)
_SCALE_BLOCK = 128  # of float8 matrices that are scaled in blocks


def _check_input(name: str, x: View, depth: int) -> None:
    require(x.ndim == 2 and x.shape[1] == depth, f"{name}: expected a matrix of {depth} columns, got {list(x.shape)}")


def _tile_word(at: Values, codes: Strided, rows: Value, columns: Value, words: int) -> Value:
    row, first = at[0] * 8 + at[2] // 4, (at[1] * words + at[3]) * (WIDEST_RUN // 2) + at[2] % 4
    word = k.const(0, k.i32)
    for pair in range(0, WIDEST_RUN // 2, 4):
        byte = codes.get([row, first + pair], (row < rows) & (first + pair < columns))
        word |= (byte >> 4) << tile_place(2 * pair)[1] | (byte & 15) << tile_place(2 * pair + 1)[1]
    return word


@planned("_convert_weight_to_int4pack")
def to_tiles(plan: Plan, codes: View, inner_tiles: int) -> View:
    """Each byte holds two codes, the first in its upper half."""
    is_bytes = codes.ndim == 2 and codes.element is k.uint8
    require(is_bytes, f"{plan.name}: expected a matrix of uint8, but got {codes.element} of shape {list(codes.shape)}")
    require(inner_tiles in (2, 4, 8), f"{plan.name}: innerKTiles must be 2, 4 or 8, but got {inner_tiles}")
    (rows, columns), words = codes.shape, k.pinned(inner_tiles) // 2
    out = plan.empty((ceil_div(rows, 8), ceil_div(2 * columns, words * WIDEST_RUN), 32, words), k.int32)
    generate(plan, _tile_word, [out], Strided.of(codes), rows, columns, k.Const(words), cost=30)
    return out


@planned("_weight_int4pack_mm")
def product_with_int4(plan: Plan, x: View, tiles: View, group: int, scales: View) -> View:
    name = plan.name
    is_packed = tiles.element is k.int32 and tiles.ndim == 4 and tiles.shape[2] == 32 and tiles.shape[3] in (1, 2, 4)
    require(
        is_packed,
        f"{name}: expected weights from _convert_weight_to_int4pack, on Keel or on CUDA, "
        f"but got {tiles.element} of shape {list(tiles.shape)}",
    )
    require(group in _GROUPS, f"{name}: the group size must be one of {_GROUPS}, but got {group}")
    is_alike = x.element in FLOATS and scales.element is x.element
    require(is_alike, f"{name}: expected an input and scales of one float dtype, got {x.element} and {scales.element}")
    rows, words, group = 8 * tiles.shape[0], k.pinned(tiles.shape[3]), k.pinned(group)
    require(
        x.ndim == 2 and not x.shape[1] % group and ceil_div(x.shape[1], words * WIDEST_RUN) == tiles.shape[1],
        f"{name}: an input of shape {list(x.shape)} does not suit weights of {list(tiles.shape)} in groups of {group}",
    )
    expect_shape(name, "scales and zeros", scales, (x.shape[1] // group, rows, 2))
    if not scales.is_contiguous or not scales.has_width(2):
        scales = copy(plan, plan.empty(scales.shape, scales.element), scales)
    codes, row_step = k.passed(contiguous(plan, tiles)), tiles.shape[1] * 32 * words
    weights = Tiles(codes, row_step, k.Const(words), k.passed(scales), rows, k.Const(group))
    return multiply_packed(plan, plan.empty((x.shape[0], rows), x.element), x, weights)


def _scaled(total: Value, *factors: Value) -> Value:
    for factor in factors:
        total = total * k.cast(factor, total.type)
    return total


@planned("_weight_int8pack_mm")
def product_with_int8(plan: Plan, x: View, weight: View, scales: View) -> View:
    suits = x.element in FLOATS and weight.element is k.int8 and weight.ndim == 2
    require(suits, f"{plan.name}: expected floats and a matrix of int8, but got {x.element} and {weight.element}")
    _check_input(plan.name, x, weight.shape[1])
    expect_shape(plan.name, "scales", scales, weight.shape[:1])
    out = plan.empty((x.shape[0], weight.shape[0]), x.element)
    return multiply_packed(plan, out, x, Elements.of(weight), _scaled, [scales])


@planned("_int_mm")
def product_of_int8(plan: Plan, a: View, b: View) -> View:
    suits = a.element in (k.int8, k.uint8) and b.element is k.int8 and b.ndim == 2
    require(suits, f"_int_mm: expected int8 matrices, but got {a.element} and {b.element} of shape {list(b.shape)}")
    _check_input("_int_mm", a, b.shape[0])
    out = plan.empty((a.shape[0], b.shape[1]), k.int32)
    return multiply_packed(plan, out, contiguous(plan, a, k.int32), Elements.of(b.transpose()))


def _scaled_and_shifted(total: Value, left: Value, right: Value, bias: Value | None) -> Value:
    return _scaled(total, left, right) if bias is None else _scaled(total, left, right) + bias


def _plan_float8(
    plan: Plan, x: View, codes: View, dtypes: tuple[torch.dtype, ...], scales: list[View], bias: View | None
) -> View:
    out = plan.empty((x.shape[0], codes.shape[1]), element_of(dtypes[1]))
    weights = Elements.of(codes.transpose(), meaning_of(dtypes[0]))
    return multiply_packed(plan, out, x, weights, _scaled_and_shifted, [*scales, bias])


_float8 = operation(_plan_float8, "_scaled_mm.planned")


def _unscaled(x: Tensor, scale: Tensor) -> Tensor:
    """A matrix whose scales are for blocks of 128 along each axis on which it has fewer of them than elements."""
    for axis, (size, given) in enumerate(zip(x.shape, scale.shape)):
        fits = given in (size, ceil_div(size, _SCALE_BLOCK))
        require(fits, f"_scaled_mm: scales of shape {list(scale.shape)} do not suit a matrix of {list(x.shape)}")
        scale = scale if given == size else scale.repeat_interleave(_SCALE_BLOCK, axis).narrow(axis, 0, size)
    return x.float() * scale


@direct("_scaled_mm")
def product_of_float8(
    a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, bias: Tensor | None = None,
    scale_result: Tensor | None = None, out_dtype: torch.dtype | None = None, use_fast_accum: bool = False,
) -> Tensor:  # fmt: skip
    fits = a.dim() == b.dim() == 2 and a.shape[1] == b.shape[0]
    require(fits, f"_scaled_mm: shapes {list(a.shape)} and {list(b.shape)} cannot be multiplied")
    if any(x.dtype.itemsize == 1 for x in (scale_a, scale_b)):
        raise k.UnsupportedError("Keel takes float32 scales, and not those of the MX and NVFP4 formats")
    require({a.dtype, b.dtype} <= FLOAT8.keys(), f"_scaled_mm: expected float8, but got {a.dtype} and {b.dtype}")
    require(scale_a.dtype == scale_b.dtype == torch.float32, "_scaled_mm: expected scales in float32")
    if bias is not None:
        require(bias.numel() == b.shape[1], f"_scaled_mm: Bias must be size {b.shape[1]} but got {bias.numel()}")
    dtype, bias = out_dtype or a.dtype, bias if bias is None else bias.reshape(-1)
    scales = [x.reshape(1, 1) if x.numel() == 1 else x for x in (scale_a, scale_b)]
    if scales[0].shape in ((1, 1), (len(a), 1)) and scales[1].shape in ((1, 1), (1, b.shape[1])):
        # float16 holds every float8 exactly.
        dtypes = b.dtype, torch.float32 if dtype in FLOAT8 else dtype
        result: Tensor = _float8(a.half(), b.view(torch.uint8), dtypes, scales, bias)
    else:
        require(scale_a.dim() == scale_b.dim() == 2, "_scaled_mm: a scale must be one number, or a matrix")
        result = _unscaled(a, scale_a) @ _unscaled(b, scale_b)
        result = result if bias is None else result + bias
    return result.to(dtype)
