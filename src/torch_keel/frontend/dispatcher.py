"""Puts Python functions into PyTorch's dispatcher."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch

from torch_keel.bridge.registry import untraced

# A Library takes its kernels away when it is collected.
libraries: list[torch.library.Library] = []


def _library(namespace: str) -> torch.library.Library:
    libraries.append(torch.library.Library(namespace, "IMPL"))
    return libraries[-1]


def implement(
    kernels: Mapping[str, Callable[..., Any]], *keys: str, namespace: str = "aten", with_keyset: bool = False
) -> None:
    """Registers each kernel under its op's name (such as ``"add.Tensor"``) on every one of the dispatch keys."""
    library = _library(namespace)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for key in keys:
            for name, kernel in kernels.items():
                library.impl(name, untraced(kernel), key, with_keyset=with_keyset)


def catch_all(kernel: Callable[..., Any], key: str) -> None:
    """Registers what runs, as ``kernel(op, *args, **kwargs)``, for an op with no kernel of its own on the key."""
    _library("_").fallback(untraced(kernel), key)


def overload(name: str, namespace: str = "aten") -> torch._ops.OpOverload:
    packet, _, variant = name.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet), variant or "default")
