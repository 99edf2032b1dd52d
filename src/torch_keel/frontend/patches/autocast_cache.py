"""Autocast's cache of cast weights is out of Python's reach, so Keel has its own, which must be cleared with it."""

from collections.abc import Callable

import torch

from torch_keel.frontend import autocast
from torch_keel.frontend.wrapping import around


def _clear_both(original: Callable[[], None]) -> None:
    original()
    autocast.forget_weights()


def install() -> None:
    around(torch, "clear_autocast_cache")(_clear_both)
