"""By default Adam and SGD make several passes over the parameters, and each costs the host time for every tensor.

Here they make one. That is what ``fused=True`` does, but it keeps the step counts on the device, which shows in a
``state_dict``. Only float32 takes this way: halves are rounded after each pass, and would give other results.
"""

import functools
import importlib
from typing import Any

import torch
from torch import Tensor

from torch_keel.bridge import tensors
from torch_keel.frontend.wrapping import around


@functools.cache
def _steps() -> Any:
    return importlib.import_module("torch_keel.ops.optimizers")  # not before the device is used


def _suits(parameters: list[Tensor], gradients: list[Tensor], options: dict[str, Any]) -> bool:
    if torch.compiler.is_compiling() or not parameters or not tensors.is_ours(parameters[0]):
        return False
    if tensors.are_watched() or torch.is_grad_enabled():
        return False
    if any(options.get(name) for name in ("capturable", "differentiable", "has_sparse_grad")):
        return False
    return (
        all(isinstance(x, int | float | None) for x in options.values())
        and tensors.PLAIN.issuperset(map(type, parameters + gradients))
        and {x.dtype for x in parameters} == {torch.float32}
        and len({x.device for x in parameters}) == 1
    )


def _numbers(options: dict[str, Any], *names: str) -> dict[str, float]:
    return {name: float(options[name]) for name in names}


def _adam(original: Any, *args: Any, **options: Any) -> None:
    if len(args) != 6 or not _suits(args[0], args[1], options) or not args[5][0].is_cpu:
        return original(*args, **options)
    *states, counters = args
    torch._foreach_add_(counters, torch.ones((), device="cpu"), alpha=1.0)
    steps = [float(counter.item()) for counter in counters]
    _steps().adam_step(
        *states,
        steps if len(set(steps)) > 1 else steps[0],
        **_numbers(options, "lr", "beta1", "beta2", "eps", "weight_decay"),
        amsgrad=options["amsgrad"],
        maximize=options["maximize"],
        decoupled=options["decoupled_weight_decay"],
    )


def _sgd(original: Any, *args: Any, **options: Any) -> None:
    # PyTorch makes the momentum buffers, on a parameter's first step.
    is_ready = len(args) == 3 and (not options["momentum"] or all(x is not None for x in args[2]))
    if not is_ready or not _suits(args[0], args[1], options):
        return original(*args, **options)
    _steps().sgd_step(
        *args[:2],
        args[2] if options["momentum"] else [],
        **_numbers(options, "lr", "momentum", "dampening", "weight_decay"),
        nesterov=options["nesterov"],
        maximize=options["maximize"],
        is_first_step=False,
    )


def install() -> None:
    around(importlib.import_module("torch.optim.adam"), "_multi_tensor_adam")(_adam)
    around(importlib.import_module("torch.optim.sgd"), "_multi_tensor_sgd")(_sgd)
