"""Autocast's cache of cast weights is out of Python's reach, so Keel has its own, which must be cleared with it."""

import functools

import torch

from torch_keel.frontend import autocast


def install() -> None:
    clear = torch.clear_autocast_cache

    @functools.wraps(clear)
    def clear_both() -> None:
        clear()
        autocast.forget_weights()

    torch.clear_autocast_cache = clear_both
