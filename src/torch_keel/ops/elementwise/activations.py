"""Activation functions and their gradients."""

from __future__ import annotations

import math
from typing import Any

from torch_keel import lang as k
from torch_keel.lang import maths
from torch_keel.ops.elementwise.definitions import define
from torch_keel.ops.elementwise.logic import clamp


def relu(x: Any) -> Any:
    return k.where(x < 0, 0, x)


define("relu", relu, cost=2)
define("_add_relu", lambda a, b, alpha, *, element: relu(k.rounded(k.fma(b, alpha, a), element)))
define("threshold", lambda x, threshold, value: k.where(x <= threshold, value, x), cost=2)
define("threshold_backward", lambda grad, x, threshold: k.where(x <= threshold, 0, grad), cost=2)
define("hardtanh", clamp, bounds=True)
define("hardtanh_backward", lambda grad, x, low, high: k.where((x <= low) | (x >= high), 0, grad))
define("leaky_relu _prelu_kernel", lambda x, slope: k.where(x > 0, x, x * slope), cost=2)
define(
    "leaky_relu_backward",
    lambda grad, x, slope, _: k.where(x > 0, grad, grad * slope),
    cost=2,
    suspect=lambda slope: slope < 0,
)
define("_prelu_kernel_backward", lambda grad, x, slope: k.where(x > 0, (grad, 0.0), (grad * slope, grad * x)))

define("hardsigmoid", lambda x: maths.divide(maths.clamp(x + 3, 0.0, 6.0), 6.0))
define("hardsigmoid_backward", lambda grad, x: k.where(abs(x) < 3, grad * (1 / 6), 0.0))
define("hardswish", lambda x: maths.divide(x * maths.clamp(x + 3, 0.0, 6.0), 6.0))
define("hardswish_backward", lambda grad, x: maths.cases(x <= -3, 0.0, x >= 3, grad, grad * k.fma(x, 1 / 3, 0.5)))
define("hardshrink", lambda x, edge: k.where(abs(x) <= edge, 0.0, x), rounds=True)
define("softshrink", lambda x, edge: x - maths.clamp(x, -edge, edge), suspect=lambda edge: edge < 0)
define("hardshrink_backward softshrink_backward", lambda g, x, edge: k.where(abs(x) <= edge, 0.0, g), rounds=True)

define("sigmoid", maths.sigmoid, cost=32)
define("sigmoid_backward", lambda grad, y: grad * k.conj(1 - y) * k.conj(y))
define("tanh_backward", lambda grad, y: grad * k.conj(1 - y * y))


def _silu_backward(grad: Any, x: Any) -> Any:
    gate = maths.sigmoid(x)
    return grad * k.conj(gate * (1 + x * (1 - gate)))


def _mish_gate(x: Any) -> Any:
    """tanh(softplus(x)), with one exponential."""
    grown = maths.exp(k.where(x > 20, 20.0, x))
    rise = grown * (grown + 2)
    return k.where(x > 20, 1.0, rise / (rise + 2))


def _mish_backward(grad: Any, x: Any) -> Any:
    gate = _mish_gate(x)
    return grad * (gate + x * maths.sigmoid(x) * (1 - gate * gate))


define("silu", lambda x: x * maths.sigmoid(x), cost=32)
define("silu_backward", _silu_backward, cost=32)
define("mish", lambda x: x * _mish_gate(x), cost=32)
define("mish_backward", _mish_backward, cost=64)

_GELU_SLOPE, _GELU_CUBE = 2 * math.sqrt(2 / math.pi), 0.044715


def _gelu_gate(x: Any, approximate: str) -> Any:
    if approximate == "tanh":  # (1 + tanh(u)) / 2 = sigmoid(2u)
        return maths.sigmoid(_GELU_SLOPE * x * k.fma(x * x, _GELU_CUBE, 1.0))
    return maths.ndtr(x)


def _gelu_backward(grad: Any, x: Any, approximate: str) -> Any:
    gate = _gelu_gate(x, approximate)
    if approximate == "tanh":
        slope = gate * (1 - gate) * _GELU_SLOPE * k.fma(x * x, 3 * _GELU_CUBE, 1.0)
    else:
        slope = maths.exp(-0.5 * x * x) * (1 / math.sqrt(2 * math.pi))
    return grad * k.fma(x, slope, gate)


define("gelu", lambda x, approximate: x * _gelu_gate(x, approximate), cost=50)
define("gelu_backward", _gelu_backward, cost=80)


def _elu(x: Any, alpha: Any, scale: Any, input_scale: Any) -> Any:
    return k.where(x > 0, x * scale, maths.expm1(x * input_scale) * (alpha * scale))


def _elu_backward(grad: Any, alpha: Any, scale: Any, input_scale: Any, is_result: bool, x: Any) -> Any:
    below = x + alpha * scale if is_result else alpha * scale * maths.exp(x * input_scale)
    return grad * k.where(x <= 0, input_scale * below, scale)


def _softplus(x: Any, beta: Any, threshold: Any) -> Any:
    return k.where(x * beta > threshold, x, maths.divide(maths.log1p(maths.exp(x * beta)), beta))


def _log_sigmoid(x: Any) -> Any:
    small = maths.exp(-abs(x))
    return k.minimum(x, 0.0) - maths.log1p(small), small


define("elu", _elu, cost=32)
define("celu", lambda x, alpha: _elu(x, alpha, 1.0, maths.divide(1.0, alpha)), cost=50, suspect=lambda alpha: not alpha)
define("elu_backward", _elu_backward, cost=32, suspect=lambda alpha: alpha < 0)
define("softplus", _softplus, cost=80)
define("softplus_backward", lambda g, x, beta, edge: k.where(x * beta > edge, g, g * maths.sigmoid(x * beta)), cost=32)
define("log_sigmoid_forward", _log_sigmoid, cost=64, contiguous=True)
define("log_sigmoid_backward", lambda grad, x, _: grad * maths.sigmoid(-x), cost=32)
