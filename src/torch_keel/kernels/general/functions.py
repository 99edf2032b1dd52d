"""The kinds of traced function that general kernels take. Each kernel's own docstring says what one is given."""

from __future__ import annotations

from collections.abc import Callable

from torch_keel.lang import Condition, Number

Results = Number | tuple[Number, ...]  # a value, or one for each output
Function = Callable[..., Results]
Action = Callable[..., None]  # it does its own stores
Term = tuple[Results, Condition]  # an item for a reducer, and whether it counts
