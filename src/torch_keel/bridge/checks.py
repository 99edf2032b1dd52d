"""What ops of every family ask of their arguments, and of the settings."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from torch_keel.plans.view import View
from torch_keel.settings import settings


def require(condition: Any, message: str) -> None:
    if not condition:
        raise RuntimeError(message)


def expect_shape(name: str, what: str, view: View | torch.Tensor, shape: Sequence[int]) -> None:
    if tuple(view.shape) != tuple(shape):
        raise RuntimeError(f"{name}: expected {what} of shape {list(shape)}, but got {list(view.shape)}")


def expect_floats(name: str, *views: View | None) -> None:
    """All of one floating-point dtype."""
    elements = [view.element for view in views if view is not None]
    if not elements[0].type.is_float:
        raise NotImplementedError(f"{name}: not implemented for {elements[0]}. Convert to a floating-point dtype.")
    if len(set(elements)) > 1:
        raise RuntimeError(f"{name}: expected tensors of one dtype, but got {', '.join(map(str, elements))}")


def may_vary() -> bool:
    """Whether an op may change its kernels, and so the order of its sums, while the program runs."""
    return settings.autotune and not torch.are_deterministic_algorithms_enabled()


def must_repeat() -> bool:
    """Whether results must be the same, bit for bit, in every run."""
    return settings.recover or torch.are_deterministic_algorithms_enabled()
