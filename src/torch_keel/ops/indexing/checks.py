"""What the indexing ops ask of their arguments."""

from __future__ import annotations

from torch_keel.bridge.layouts import with_axis, wrap_axis
from torch_keel.plans.view import View


def axis_for_elements(x: View, dim: int, index: View, source: View | None = None) -> int:
    """Checks the sizes for `gather` and `scatter`, whose index has a place for each element."""
    axis = wrap_axis(dim, x.ndim)
    sizes = with_axis(index).shape
    too_large = any(i != axis and size > most for i, (size, most) in enumerate(zip(sizes, with_axis(x).shape)))
    if index.numel and (too_large or (source and any(a > b for a, b in zip(sizes, with_axis(source).shape)))):
        raise RuntimeError(
            f"Expected index {list(index.shape)} to be no larger than self {list(x.shape)} apart from dimension {axis}"
            + (f" and to be no larger size than src {list(source.shape)}" if source else "")
        )
    return axis


def vector(name: str, index: View) -> View:
    if index.ndim > 1:
        raise IndexError(f"{name}(): Index is supposed to be a vector, but got size {list(index.shape)}")
    return with_axis(index)
