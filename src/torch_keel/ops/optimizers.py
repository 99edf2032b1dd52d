"""Whole steps of Adam, SGD and Adagrad in one launch, and the ops of gradient scaling."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from torch_keel import lang as k
from torch_keel.bridge import overlap, registry
from torch_keel.bridge.planning import operation, planned
from torch_keel.kernels.general.coordinates import Strided
from torch_keel.kernels.general.elementwise import elementwise
from torch_keel.kernels.general.lists import Request, elementwise_many
from torch_keel.lang import maths
from torch_keel.ops.elementwise.arithmetic import lerp
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View


@dataclass(frozen=True)
class _Step:
    """One element's optimizer step, with gradient scaling around it: it unscales, and skips a step that overflowed.

    `rule(parameter, gradient, *states, *numbers, *flags)` gives the new parameter and states.
    """

    rule: Callable[..., Any]
    maximize: bool
    flags: tuple[bool, ...]

    def __call__(self, scale: Any, found_inf: Any, parameter: Any, given: Any, *rest: Any) -> Any:
        rest = tuple(x if x is None else k.cast(x, parameter.type) for x in rest)
        gradient = given if scale is None else maths.divide(given, scale)
        new = self.rule(parameter, -gradient if self.maximize else gradient, *rest, *self.flags)
        new, old = new if scale is None else (gradient, *new), (*[given] * (scale is not None), parameter, *rest)
        return new if found_inf is None else k.where(found_inf == 1, old[: len(new)], new)


def _update(plan: Plan, step: _Step, lists: list[list[View]], numbers: list[Any], scale: Any, found_inf: Any) -> None:
    """`lists` are the parameters, gradients and states. A number is late, a view, a list of either, or None."""
    count = len(lists[0])
    if any(len(each) not in (0, count) for each in (*lists, *(x for x in numbers if isinstance(x, list)))):
        raise RuntimeError(f"{plan.name}: every list must have one tensor for each of the {count} parameters")

    @functools.cache
    def argument(x: Any, type_: k.Type) -> Any:
        return x.view() if isinstance(x, View) else x if x is None else k.Scalar(x, type_)

    requests = []
    for row, parameter in enumerate(lists[0]):
        views: list[Any] = [each[row] if each else None for each in lists]
        if not parameter.element.type.is_float or any(x and x.shape != parameter.shape for x in views):
            raise RuntimeError(
                f"{plan.name}: a parameter must be real floating point, with a gradient and states of its shape, "
                f"but number {row} has {[x for x in views if x]}"
            )
        given = (scale, found_inf, *(x[row] if isinstance(x, list) else x for x in numbers))
        lone = [argument(x, parameter.element.type) for x in given]
        outputs = [x for x in (views[1] if scale else None, parameter, *views[2:]) if x]
        for view in outputs:
            overlap.refuse_self_overlap(view)
        requests.append(Request(step, outputs, [*lone[:2], *views, *lone[2:]], 100))
    elementwise_many(plan, requests)


def _adam_rule(parameter: Any, gradient: Any, mean: Any, square: Any, peak: Any, *numbers: Any) -> Any:
    step, rate, rest1, beta2, rest2, log1, log2, decay, eps, decoupled = numbers
    if decay is not None:
        if decoupled:
            parameter = parameter * (1 - rate * decay)
        else:
            gradient = k.fma(parameter, decay, gradient)
    mean, square = lerp(mean, gradient, rest1), k.fma(rest2 * gradient, gradient, square * beta2)
    peaks = [] if peak is None else [k.maximum(peak, square)]
    # 1 - beta ** step, with none of the digits lost that a float32 beta would lose.
    bias1, bias2 = -maths.expm1(step * log1), -maths.expm1(step * log2)
    spread = maths.sqrt([square, *peaks][-1]) * maths.rsqrt(bias2) + eps
    return parameter - maths.divide(rate, bias1) * maths.divide(mean, spread), mean, square, *peaks


def _rest(share: float) -> float:
    return 1 - share


def _log(beta: float) -> float:
    return math.log(beta) if beta > 0 else -math.inf


def _adam(plan: Plan, *lists: Any, lr: Any, beta1: Any, beta2: Any, eps: Any, maximize: bool, **options: Any) -> None:
    parameters, gradients, means, squares, peaks, steps = lists
    betas = [beta1.map(_rest), beta2, beta2.map(_rest), beta1.map(_log), beta2.map(_log)]
    numbers = [steps, lr, *betas, options["weight_decay"], eps]
    states: list[list[View]] = [parameters, gradients, means, squares, peaks if options["amsgrad"] else []]
    step = _Step(_adam_rule, maximize, (options.get("decoupled", False),))
    _update(plan, step, states, numbers, options.get("grad_scale"), options.get("found_inf"))


def _sgd_rule(parameter: Any, gradient: Any, velocity: Any, *numbers: Any) -> Any:
    rate, decay, momentum, share, nesterov, is_first = numbers
    if decay is not None:
        gradient = k.fma(parameter, decay, gradient)
    if velocity is None:
        return (k.fma(gradient, -rate, parameter),)
    velocity = gradient if is_first else k.fma(gradient, share, velocity * momentum)
    return k.fma(k.fma(velocity, momentum, gradient) if nesterov else velocity, -rate, parameter), velocity


def _sgd(plan: Plan, *lists: Any, lr: Any, momentum: Any, dampening: Any, maximize: bool, **options: Any) -> None:
    numbers = [lr, options["weight_decay"], momentum, dampening.map(_rest)]
    step = _Step(_sgd_rule, maximize, (options["nesterov"], options["is_first_step"]))
    _update(plan, step, list(lists), numbers, options.get("grad_scale"), options.get("found_inf"))


def _adagrad_rule(parameter: Any, gradient: Any, total: Any, *numbers: Any) -> Any:
    step, rate, slowing, decay, eps = numbers
    if decay is not None:
        gradient = k.fma(parameter, decay, gradient)
    total, rate = k.fma(gradient, gradient, total), maths.divide(rate, 1 + (step - 1) * slowing)
    return parameter - rate * maths.divide(gradient, maths.sqrt(total) + eps), total


def _adagrad(plan: Plan, *lists: Any, lr: Any, lr_decay: Any, eps: Any, maximize: bool, **options: Any) -> None:
    *states, steps = lists
    numbers = [steps, lr, lr_decay, options["weight_decay"], eps]
    step = _Step(_adagrad_rule, maximize, ())
    _update(plan, step, states, numbers, options.get("grad_scale"), options.get("found_inf"))


def _on_lists(planner: Any, name: str, written: int, late: Sequence[Any]) -> Callable[..., None]:
    """An op that updates the lists in its first `written` arguments.

    The second of them holds the gradients, which are written only when they are unscaled.
    """
    together = operation(planner, f"{name}.lists", late)

    @functools.wraps(together)
    def kernel(*args: Any, **kwargs: Any) -> None:
        if "weight_decay" in kwargs:
            kwargs["weight_decay"] = kwargs["weight_decay"] or None  # no decay, even of an infinite parameter
        changed, gradients = [args[0], *args[2:written]], list(args[1:written][:1])
        if kwargs.get("grad_scale") is not None:
            changed, gradients = changed + gradients, []
        if overlap.entangled(changed, gradients):
            for row in range(len(args[0])):
                together(*(x[row : row + 1] if isinstance(x, list) else x for x in args), **kwargs)
        elif args[0]:
            together(*args, **kwargs)
        for each in changed:
            torch._C._increment_version(each)

    return kernel


_NUMBERS = ("lr", "lr_decay", "beta1", "beta2", "eps", "weight_decay", "momentum", "dampening")
# The steps, which are the last list, may also be numbers, or one number for all.
adam_step = _on_lists(_adam, "_fused_adam_", 5, (5, *_NUMBERS))
sgd_step = _on_lists(_sgd, "_fused_sgd_", 3, _NUMBERS)

for _name, _kernel in {
    "_fused_adam_": adam_step,
    "_fused_adamw_": _on_lists(functools.partial(_adam, decoupled=True), "_fused_adamw_", 5, (5, *_NUMBERS)),
    "_fused_sgd_": sgd_step,
    "_fused_adagrad_": _on_lists(_adagrad, "_fused_adagrad_", 3, (3, *_NUMBERS)),
}.items():
    for _overload in filter(registry.find, (_name, f"{_name}.tensor_lr")):
        registry.direct(_overload)(_kernel)


def _one(plan: Plan, name: str, view: View, element: k.Element = k.float32) -> View:
    if view.numel != 1 or view.element is not element:
        raise RuntimeError(f"{plan.name}: {name} must be a 1-element {element} tensor, not {view}")
    return view.view()


def _unscaled(x: Any, inverse: Any, found_inf: Strided) -> Any:
    with k.when(~maths.isfinite(x)):
        found_inf.put([], 1.0)  # several invocations may store here at once, but all store the same
    return x * k.cast(inverse, x.type)


def _unscale(plan: Plan, gradients: list[View], found_inf: View, inverse: View) -> None:
    if not all(view.element.type.is_float for view in gradients):
        raise RuntimeError(f"{plan.name}: gradients must be real floating point tensors")
    for view in gradients:
        overlap.refuse_self_overlap(view)
    shared = [_one(plan, "inv_scale", inverse), Strided.of(_one(plan, "found_inf", found_inf))]
    elementwise_many(plan, [Request(_unscaled, [view], [view, *shared]) for view in gradients])


_UNSCALE = "_amp_foreach_non_finite_check_and_unscale_"
registry.direct(_UNSCALE)(_on_lists(_unscale, _UNSCALE, 1, ()))


def _next_scale(scale: Any, streak: Any, found_inf: Any, growth: Any, backoff: Any, interval: Any) -> Any:
    due, grown = streak + 1 == interval, scale * growth
    after_success = k.where(due & maths.isfinite(grown), grown, scale), k.where(due, 0, streak + 1)
    return k.where(found_inf != 0, (scale * backoff, 0), after_success)


@planned("_amp_update_scale_", late=("growth", "backoff"))
def update_scale(plan: Plan, scale: View, streak: View, found_inf: View, growth: Any, backoff: Any, every: int) -> View:
    state = [_one(plan, "current_scale", scale), _one(plan, "growth_tracker", streak, k.int32)]
    numbers = [k.Scalar(growth, k.f32), k.Scalar(backoff, k.f32), k.Scalar(every, k.i64)]
    elementwise(plan, _next_scale, state, [*state, _one(plan, "found_inf", found_inf), *numbers])
    return scale
