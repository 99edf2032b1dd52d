"""Padding with a constant, or from the edges. Circular padding is made of copies."""

from __future__ import annotations

from typing import Any

from torch_keel.bridge import registry
from torch_keel.bridge.checks import expect_shape
from torch_keel.bridge.layouts import like_input, preserved_strides
from torch_keel.bridge.planning import planned
from torch_keel.kernels.nn import padding as kernels
from torch_keel.ops.creating.fills import fitting
from torch_keel.ops.nn.images import batched, result_shape
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View


@planned("constant_pad_nd", late=("value",))
def constant_pad(plan: Plan, x: View, pads: list[int], value: Any = None) -> View:
    if len(pads) % 2 or len(pads) > 2 * x.ndim:
        raise RuntimeError(f"pad: expected an even number of pads, up to {2 * x.ndim}, but got {len(pads)}")
    before, after = pads[::2][::-1], pads[1::2][::-1]
    shape = list(x.shape)
    for axis, (front, back) in enumerate(zip(before, after), x.ndim - len(before)):
        if shape[axis] + min(front, 0) + min(back, 0) < 0:
            raise RuntimeError(f"pad: pads of {front} and {back} crop more than all {shape[axis]} of dimension {axis}")
        shape[axis] += front + back
    strides = preserved_strides(x) if tuple(shape) == x.shape and not any(pads) else like_input(shape, x)
    out = plan.empty(shape, x.element, strides)
    return kernels.pad_with(plan, out, x, before, 0 if value is None else fitting(value, x.element))


def _define(name: str, spatial: int, mirror: bool) -> None:
    op: Any = registry.find(name)

    @planned(name)
    def forward(plan: Plan, x: View, pads: list[int]) -> View:
        shape = result_shape(op, x, spatial, pads)
        out = plan.empty(shape, x.element, like_input(shape, x) if x.ndim == spatial + 2 else None)
        kernels.pad_from_edges(plan, batched(out, spatial), batched(x, spatial), pads[::2][::-1], mirror)
        return out

    @planned(f"{name}_backward")
    def backward(plan: Plan, grad: View, x: View, pads: list[int]) -> View:
        expect_shape(plan.name, "grad_output", grad, result_shape(op, x, spatial, pads))
        out = plan.empty(x.shape, x.element, like_input(x.shape, x))
        gradient = kernels.reflection_gradient if mirror else kernels.replication_gradient
        gradient(plan, batched(out, spatial), batched(grad, spatial), pads[::2][::-1])
        return out


for _spatial in (1, 2, 3):
    _define(f"reflection_pad{_spatial}d", _spatial, mirror=True)
    _define(f"replication_pad{_spatial}d", _spatial, mirror=False)
