"""The negative log likelihood loss, for classes on axis 1 and any further axes."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from torch_keel import lang as k
from torch_keel.bridge.planning import planned
from torch_keel.kernels.general.coordinates import Strided, divisors, unravel
from torch_keel.kernels.general.elementwise import as_bits, fill, for_each, generate
from torch_keel.kernels.general.reduce import fold
from torch_keel.kernels.general.reducers import Sum, average
from torch_keel.ops.nn.pointwise_losses import MEAN, NONE
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View


class _Labels(NamedTuple):
    """What a kernel needs to find each sample's class and its weight."""

    targets: Strided
    weights: Strided | None
    classes: Any  # how many there are
    ignored: Any  # the target of samples that do not count

    def read(self, at: Any) -> tuple[list[Any], Any, Any]:
        """The coordinates of a sample's score for its class, whether it counts, and its weight."""
        target = k.cast(self.targets.get(at), k.i64)
        wanted, inside = target != self.ignored, (target >= 0) & (target < self.classes)
        with k.when(wanted & ~inside):
            k.fault(IndexError, "Target {} is out of bounds for {} classes.", target, self.classes)
        label, counts = k.cast(target, k.index_type()), wanted & inside
        return [at[0], label, *at[1:]], counts, self.weights.get([label], counts) if self.weights else counts


def _weighted(at: Any, scores: Strided, labels: _Labels) -> tuple[Any, Any]:
    place, counts, weight = labels.read(at)
    weight = k.cast(weight, scores.buffer.type)
    return k.where(counts, -scores.get(place, counts) * weight, 0.0), weight


def _sample(_: Any, position: Any, sizes: Any, scores: Strided, labels: _Labels) -> tuple[Any, bool]:
    return _weighted(unravel(position, sizes), scores, labels), True


def _mean(total: Any, weight: Any) -> tuple[Any, Any]:
    return average(total, weight), weight


def _slope(at: Any, out: Strided, grad: Strided, total: Any, labels: _Labels) -> None:
    place, counts, weight = labels.read(at)
    with k.when(counts):
        slope = -grad.get(at) if total is None else average(-grad.get(at), total[0])
        out.put(place, slope * k.cast(weight, slope.type))


def _batched(image: bool, x: View, target: View, weight: View | None, ignored: int) -> tuple[View, View, _Labels]:
    """Checks the arguments, and gives a lone sample a batch axis."""
    name = "nll_loss2d" if image else "nll_loss"
    if (x.ndim, target.ndim) not in ([(4, 3)] if image else [(1, 0), (1, 1), (2, 1)]):
        wanted = "4D input with a 3D target" if image else "1D or 2D input with a 0D or 1D target"
        kind = IndexError if (x.ndim, target.ndim) == (2, 0) and not image else RuntimeError
        raise kind(f"{name}: expected {wanted}, but got input {list(x.shape)} and target {list(target.shape)}")
    if x.ndim == 1:
        if target.numel != 1:
            raise ValueError(f"For 1D input, 1D target must have size 1, but got target size: {target.numel}")
        x, target = x.unsqueeze(0), target.view(1)
    if (x.shape[0], *x.shape[2:]) != target.shape:
        raise RuntimeError(f"{name}: size mismatch (got input: {list(x.shape)}, target: {list(target.shape)})")
    if target.element not in (k.int64, k.uint8):
        raise RuntimeError(f"{name}: expected target dtype to be Long or Byte, but got {target.element}")
    if not x.element.type.is_float:
        raise NotImplementedError(f"{name} is not implemented for {x.element}")
    classes = x.shape[1]
    if weight and (weight.numel != classes or (weight.ndim > 1 and not image)):
        raise RuntimeError(
            f"weight tensor should be defined either for all {classes} classes or no classes "
            f"but got weight tensor of shape: {list(weight.shape)}"
        )
    if weight and weight.element is not x.element:
        raise RuntimeError(f"{name}: expected scalar type {x.element} for the weight but found {weight.element}")
    weights = Strided.of(weight.view(classes)) if weight else None
    return x, target, _Labels(Strided.of(target), weights, classes, k.Scalar(ignored, k.i64))


def _forward(
    image: bool, plan: Plan, x: View, target: View, weight: View | None, reduction: int, ignored: int
) -> tuple[View, View]:
    scores, target, labels = _batched(image, x, target, weight, ignored)
    total = plan.empty((), x.element)
    if reduction == NONE and x.ndim > 1:
        out = plan.empty(target.shape, x.element)
        generate(plan, _weighted, [out], Strided.of(scores), labels)
        return out, fill(plan, total, 0)
    out, reducer = plan.empty((), x.element), Sum(x.element.type, 2)
    arguments = divisors(target.shape), Strided.of(scores), labels
    finish = _mean if reduction == MEAN else None
    fold(plan, reducer, [out.view(1), total.view(1)], target.numel, _sample, *arguments, finish=finish, adjacent=True)
    return out, total


def _backward(
    image: bool, plan: Plan, grad: View, x: View, target: View, weight: Any, reduction: int, ignored: int, total: View
) -> View:
    scores, target, labels = _batched(image, x, target, weight, ignored)
    each = reduction == NONE and x.ndim > 1
    if total.numel != 1 or (grad.shape != target.shape if each else grad.numel != 1):
        raise RuntimeError(f"{plan.name}: a gradient of shape {list(grad.shape)} does not fit the loss")
    out = plan.empty(x.shape, x.element)
    fill(plan, as_bits(out), 0)
    grads = Strided.of(grad if each else grad.view().expand(target.shape))
    written = Strided.of(out.view(*scores.shape))
    for_each(plan, _slope, target.shape, written, grads, total if reduction == MEAN else None, labels)
    return out


for _name, _image in (("nll_loss", False), ("nll_loss2d", True)):
    planned(f"{_name}_forward")(functools.partial(_forward, _image))
    planned(f"{_name}_backward")(functools.partial(_backward, _image))
