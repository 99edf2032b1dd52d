"""How the kernels reach one head's rows. The queries of a group of heads are one list of rows, by position first."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torch_keel import lang as k
from torch_keel.kernels.general.coordinates import dot, known
from torch_keel.lang import Buffer, Condition, Divider, Numbers, Size, Sizes, Value, Values
from torch_keel.plans.view import View


class Operand(NamedTuple):
    """A view of [image, key head, head of its group, position, feature] as a kernel's argument."""

    buffer: Buffer
    outer: Sizes  # the strides of the image, the key head and the split
    member: Size | None  # the stride between the heads of a group, if it has several
    position: Size
    step: Size  # between features
    features: int  # traced unless it is `fixed`, and then not to be read
    width: int  # features in one access

    @classmethod
    def of(cls, view: View, fixed: bool = True) -> Operand:
        """A sixth axis, in front, is that of the splits. `fixed` features are part of the kernel's identity.

        Others are a mask's keys, whose number changes from batch to batch. Each width is more kernels to compile.
        """
        split = view.strides[0] if view.ndim == 6 else k.Const(0)
        image, head, member, position, step = view.strides[-5:]
        features = view.shape[-1]
        return cls(
            k.passed(view),
            (image, head, split),
            member if view.shape[-3] > 1 else None,
            known(position),
            known(step),
            k.Const(features) if fixed else features,
            k.Const(view.width(-1, 8 if fixed else 4, least=4)),
        )


class Rows:
    """One head of an operand, in a kernel. Its buffer starts at row `start`, and there is no row `end`."""

    def __init__(self, operand: Operand, place: Values, group: Divider, end: Size, start: Size = 0) -> None:
        self._operand, self._group, self._start, self.end = operand, group, start, end
        self._base = dot(place, operand.outer)
        self.element, self.features, self.width = operand.buffer.element, operand.features, operand.width

    def offset(self, row: Value, feature: Size = 0) -> Value:
        operand, row = self._operand, row - self._start
        if operand.member is None:
            return self._base + row * operand.position + feature * operand.step
        position, member = divmod(row, self._group)
        return self._base + (position * operand.position + member * operand.member) + feature * operand.step

    def nearest(self, row: Value, feature: Size = 0, count: int = 1) -> list[Value]:
        """Some values of a row, or of the last one if it is past the end."""
        return self._operand.buffer.load(self.offset(k.least(row, self.end - 1), feature), count)

    def fetch(self, row: Value, feature: Size, run: int, reach: int, wanted: Condition = True) -> list[Value]:
        """A run's bits, undecoded so that nothing waits for them, and zero outside. No run passes feature `reach`."""
        width, words = min(run, self.width), []
        for skip in range(0, run, width):
            inside = (row < self.end) & wanted & (reach <= self.features or feature + skip < self.features)
            words += self._operand.buffer.load_words(self.offset(row, feature + skip), width, inside)
        return words

    def packed(self, words: Values) -> list[Value]:
        """What `fetch` gave, with two halves in each word even if they were fetched one by one."""
        if self.width > 1 or self.element.size == 4:
            return list(words)
        return [low | high << 16 for low, high in zip(words[::2], words[1::2])]

    def decoded(self, words: Values) -> list[Value]:
        if self.width == 1:
            return [k.decode([word], self.element, 1)[0] for word in words]
        return k.decode(words, self.element, len(words) * 4 // self.element.size)

    def put(self, row: Value, feature: Size, values: Numbers, wanted: Condition = True) -> None:
        width = min(len(values), self.width)
        for skip in range(0, len(values), width):
            with k.when((row < self.end) & (feature + skip < self.features) & wanted):
                self._operand.buffer.store(self.offset(row, feature + skip), values[skip : skip + width])


def shares(lines: int, length: int, run: int) -> Sequence[tuple[Value, Value, Condition]]:
    """This invocation's runs of a tile: the line, the place in it, and whether the tile has that line."""
    size, across, found = k.group_size(), length // run, []
    for first in range(0, lines * across, size):
        if size % across:
            line, place = divmod(k.local_id() + first, across)
        else:
            line, place = k.local_id() // across + first // across, k.local_id() % across
        found.append((line, place * run, first + size <= lines * across or line < lines))
    return found
