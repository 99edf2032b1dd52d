"""The elements of a matrix's lower or upper triangle, numbered row by row."""

from __future__ import annotations

from typing import NamedTuple

from torch_keel import lang as k
from torch_keel.lang import Size, Value


class Triangle(NamedTuple):
    """Finds an element's row and column from its number.

    A lower triangle has a slope of ever longer rows, and then full rows. An upper one is a lower one read backwards.
    """

    rows: Size
    columns: Size
    first_row: Size
    first_length: Size
    slope: Size  # elements in rows that are not full
    size: Size
    upper: bool

    @classmethod
    def of(cls, rows: int, columns: int, diagonal: int, upper: bool) -> Triangle:
        diagonal = columns - rows - diagonal if upper else diagonal
        first_row, first_length = min(max(-diagonal, 0), rows), min(max(diagonal + 1, 1), columns)
        short = min(rows - first_row, columns - first_length)
        slope = short * first_length + short * (short - 1) // 2
        size = slope + (rows - first_row - short) * columns
        return cls(rows, columns, first_row, first_length, slope, size, upper)

    def place(self, number: Value) -> tuple[Value, Value]:
        number = self.size - 1 - number if self.upper else number
        cut = k.cast(self.first_length, k.i64)
        length, column = _in_whole_triangle(k.cast(number, k.i64) + ((cut * (cut - 1)) >> 1))
        full, beyond = divmod(k.greatest(number - self.slope, 0), self.columns)
        on_slope = (k.cast(length, number.type), k.cast(column, number.type))
        length, column = k.where(number < self.slope, on_slope, (self.columns + full, beyond))
        row = self.first_row + length - self.first_length
        return (self.rows - 1 - row, self.columns - 1 - column) if self.upper else (row, column)


def _in_whole_triangle(number: Value) -> tuple[Value, Value]:
    """Among rows of length 1, 2, 3...: the length of an element's row, and its column."""

    def column_in(length: Value) -> Value:
        return number - ((length * (length - 1)) >> 1)

    length = k.cast(k.native("sqrt", k.cast(number, k.f32) * 2 + 0.25) + 0.5, k.i64)
    # float32 gets near, a step of Newton's method to within one, and integers settle it.
    length += k.cast(k.native("floor", k.cast(column_in(length), k.f32) / k.cast(k.greatest(length, 1), k.f32)), k.i64)
    length += k.cast(column_in(length) >= length, k.i64) - k.cast(column_in(length) < 0, k.i64)
    return length, column_in(length)
