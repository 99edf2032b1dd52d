"""Polynomials that are fitted when a kernel first needs them, so that the source holds formulas and no tables."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

from torch_keel import lang as k
from torch_keel.lang import Value
from torch_keel.lang.maths.floats import digits, polynomial

_lock = threading.Lock()  # mpmath's functions change their context's precision as they go


@functools.cache
def _precise() -> Any:
    import mpmath

    context = mpmath.mp.clone()
    context.prec = 160
    return context


class Fit:
    """`formula(mp, x)`, written with mpmath, as a traced function of x between two bounds.

    The error is under half a ULP of the formula's smallest value there, or of its largest if it changes sign.
    """

    def __init__(self, formula: Callable[[Any, Any], Any], low: float, high: float) -> None:
        self._formula, self._low, self._high = formula, low, high
        self._fitted: dict[int, tuple[float, float, list[float]]] = {}

    def __call__(self, x: Value) -> Value:
        with _lock:
            if digits(x) not in self._fitted:
                self._fitted[digits(x)] = self._fit(digits(x))
        centre, scale, coefficients = self._fitted[digits(x)]
        with k.exact():
            moved = x - centre if centre else x
        return polynomial(moved if scale == 1 else moved * scale, coefficients)

    def _fit(self, bits: int) -> tuple[float, float, list[float]]:
        mp, count = _precise(), 20 if bits < 32 else 40
        middle, radius = mp.mpf(self._low + self._high) / 2, mp.mpf(self._high - self._low) / 2
        cosines = [mp.cospi(mp.mpf(i) / (2 * count)) for i in range(4 * count)]
        points = [middle + radius * cosines[2 * i + 1] for i in range(count)]
        values = [self._formula(mp, point) for point in points]
        sizes = [abs(value) for value in values]
        if min(values) < 0 < max(values):
            sizes = [max(sizes)] * count
        series = [
            mp.fdot(values, [cosines[n * (2 * i + 1) % (4 * count)] for i in range(count)]) * (2 if n else 1) / count
            for n in range(count)
        ]
        spare = min(sizes) * mp.mpf(2) ** -(bits + 1)
        while (spare := spare - abs(series[-1])) > 0:
            series.pop()
        assert len(series) < count, "no polynomial fits: narrow the bounds"

        # Powers of x, or of its distance from the middle: whichever cancels less. The scale keeps them in range.
        scale = 2.0 ** -round(float(mp.log(radius, 2)))

        def about(centre: float) -> tuple[float, float, list[float]]:
            return centre, scale, _monomials(series, (centre - middle) / radius, 1 / (radius * scale))

        def cancellation(form: tuple[float, float, list[float]]) -> float:
            centre, _, coefficients = form
            return max(
                sum(abs(c * (float(point - centre) * scale) ** n) for n, c in enumerate(coefficients)) / float(size)
                for point, size in zip(points, sizes)
            )

        return min(about(0.0), about(round(float(middle) * scale * 64) / (scale * 64)), key=cancellation)


def _monomials(series: list[Any], offset: Any, slope: Any) -> list[float]:
    """The coefficients, in u, of a Chebyshev series in offset + slope * u."""
    total = [0] * len(series)
    before, term = [offset, slope], [1]
    for weight in series:
        total = [sum_ + weight * c for sum_, c in zip(total, term + [0] * len(series))]
        following = [2 * (offset * a + slope * b) - c for a, b, c in zip([*term, 0], [0, *term], [*before, 0, 0])]
        before, term = term, following
    return [float(c) for c in total]
