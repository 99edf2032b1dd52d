"""The kernels of examples/rms_norm.py in Triton, for own_kernels.py."""

from functools import partial

import triton
import triton.language as tl


@triton.jit
def normalize(out, scales, x, weight, eps, stride, size, block: tl.constexpr):
    row, i = tl.program_id(0), tl.arange(0, block)
    values = tl.load(x + row * stride + i, i < size, 0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(values * values) / size + eps)
    tl.store(scales + row, scale)
    tl.store(out + row * stride + i, values * scale * tl.load(weight + i, i < size, 0.0).to(tl.float32), i < size)


@triton.jit
def gradient(out, grad, x, weight, scales, stride, size, block: tl.constexpr):
    row, i = tl.program_id(0), tl.arange(0, block)
    values, scale = tl.load(x + row * stride + i, i < size, 0.0).to(tl.float32), tl.load(scales + row)
    slopes = tl.load(grad + row * stride + i, i < size, 0.0).to(tl.float32)
    slopes *= tl.load(weight + i, i < size, 0.0).to(tl.float32)
    shared = tl.sum(slopes * values) * scale * scale / size
    tl.store(out + row * stride + i, (slopes - values * shared) * scale, i < size)


def launches(out, scales, x, weight, grad):
    sizes = x.stride(0), x.shape[1], triton.next_power_of_2(x.shape[1])
    forward = partial(normalize[(len(x),)], out, scales, x, weight, 1e-6, *sizes)
    backward = partial(gradient[(len(x),)], out, grad, x, weight, scales, *sizes)
    return [[partial(each, num_warps=warps) for warps in (4, 8)] for each in (forward, backward)]
