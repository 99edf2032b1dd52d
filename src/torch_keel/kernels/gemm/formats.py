"""Weights that are kept in a few bits each. A format says how to load a run of one row, and what its bits mean.

Runs are a power of two long, up to the format's `width`, and start at a multiple of their length. `fetch` only loads,
so that a kernel can have many runs on their way before it waits for one to `decode`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from torch_keel import lang as k
from torch_keel.kernels.general.coordinates import Strided, known
from torch_keel.lang import Array, Buffer, Size, Value, Values
from torch_keel.plans.view import View

WIDEST_RUN = 32  # no format's scales change within so many weights
TABLE_BYTES = 64  # of shared memory, which a format may take


class Decoded(NamedTuple):
    """Weights, as levels * scale + zero. A product can apply the last two once for the whole run."""

    levels: Values
    scale: Value | None = None
    zero: Value | None = None

    @property
    def weights(self) -> list[Value]:
        if self.scale is None:
            return list(self.levels)
        return [x * self.scale if self.zero is None else k.fma(x, self.scale, self.zero) for x in self.levels]


class Format(Protocol):
    @property
    def width(self) -> int: ...
    def opened(self) -> Format:
        """What the kernel decodes with. The whole workgroup calls this once, at its start."""

    def fetch(self, row: Value, first: Value, count: int, /) -> list[Value]: ...
    def decode(self, fetched: Values, count: int, /) -> Decoded: ...


def _signed_byte(word: Value, place: int) -> Value:
    """As a float. Its bits, plus 128, become the end of a float's fraction, since converting is slow."""
    half, shift = (word ^ 0x80808080) >> 16 * (place // 2), 8 * (place % 2)
    with k.exact():
        return k.bitcast((half & (0xFF << shift)) | ((127 + 23 - shift) << 23), k.f32) - (2.0 ** (23 - shift) + 128)


class Elements(NamedTuple):
    """A matrix with an element for each weight. `meaning` gives a byte's value, if it is not the number itself."""

    matrix: Strided
    width: int
    meaning: Callable[[Value], Value] | None = None

    @classmethod
    def of(cls, view: View, meaning: Callable[[Value], Value] | None = None) -> Elements:
        return cls(Strided(k.passed(view), (view.strides[0], known(view.strides[1]))), k.Const(view.width()), meaning)

    def opened(self) -> Elements:
        return self

    def fetch(self, row: Value, first: Value, count: int) -> list[Value]:
        return self.matrix.buffer.load_words(self.matrix.offset([row, first]), count)

    def decode(self, fetched: Values, count: int) -> Decoded:
        element = self.matrix.buffer.element
        if element is k.int8:
            return Decoded([_signed_byte(fetched[i // 4], i % 4) for i in range(count)])
        return Decoded([self.meaning(x) if self.meaning else x for x in k.decode(fetched, element, count)])


class Tiles(NamedTuple):
    """PyTorch's four bits, laid out as CUDA does: [rows / 8, columns / (32 * words), 32 lanes, words].

    A row has four of the lanes, and a word from each holds 32 of its weights: see `tile_place`.
    A weight is (code - 8) * scale + zero, and those two are [columns / group, rows, 2].
    """

    codes: Buffer
    row_step: Size  # words from one tile of rows to the next
    words: int
    scales: Buffer
    rows: Size
    group: int
    width: int = k.Const(WIDEST_RUN)

    def opened(self) -> Tiles:
        return self

    def fetch(self, row: Value, first: Value, count: int) -> list[Value]:
        tile, word = divmod(first >> 5, self.words)
        start = (row >> 3) * self.row_step + (tile * 32 + (row & 7) * 4) * self.words + word
        codes = [self.codes.load_words(start + lane * self.words)[0] for lane in range(4)]
        codes = [x >> ((first & 31) >> 1) for x in codes] if count < WIDEST_RUN else codes
        return codes + self.scales.load_words((first // self.group * self.rows + row) * 2, 2)

    def decode(self, fetched: Values, count: int) -> Decoded:
        """Masked, a word is two halves so small that they are denormal: each is its code times 2^-24."""
        pairs = [(fetched[lane] >> shift) & 0x000F000F for lane, shift in map(tile_place, range(0, count, 2))]
        scale, zero = k.decode(fetched[4:], self.scales.element, 2)
        with k.exact():
            return Decoded(k.decode(pairs, k.float16, count), scale * 2.0**24, zero - 8 * scale)


def tile_place(weight: int) -> tuple[int, int]:
    """For one of a run of 32 weights: which of the row's four lanes has it, and at which bit of the word."""
    return weight // 2 % 4, 4 * (weight // 8) + 16 * (weight % 2)


class Nested(NamedTuple):
    """Scales that are bytes themselves: levels[byte] * scales[number / NESTED_BLOCK] + offset."""

    codes: Buffer
    levels: Buffer
    offset: Buffer


NESTED_BLOCK = 256


class Codebook(NamedTuple):
    """bitsandbytes' four bits. Two codes share a byte, the first in its upper half, and each names one of 16 levels.

    The rows follow each other with no gap, and each `block` of weights has a scale.
    """

    codes: Buffer
    columns: Size
    levels: Sequence[float] | Buffer | Array
    scales: Buffer
    block: int
    nested: Nested | None
    width: int

    def opened(self) -> Codebook:
        table = k.shared(k.f32, 16)
        with k.loop(k.local_id(), 16, k.group_size()) as code:
            if isinstance(self.levels, Sequence):
                table[code] = sum(k.where(code == i, level, 0.0) for i, level in enumerate(self.levels))
            else:
                table[code] = self.levels[code]
        k.barrier()
        return self._replace(levels=table)

    def fetch(self, row: Value, first: Value, count: int) -> list[Value]:
        number = row * self.columns + first
        codes, block = self.codes.load_words(number >> 1, max(count // 2, 1)), number // self.block
        codes = [codes[0] << ((number & 1) * 4)] if count == 1 else codes
        if self.nested:
            return [*codes, self.nested.codes[block], self.scales[block // NESTED_BLOCK]]
        return [*codes, self.scales[block]]

    def decode(self, fetched: Values, count: int) -> Decoded:
        assert isinstance(self.levels, Array)
        scale = fetched[-1]
        if self.nested:
            with k.exact():
                scale = self.nested.levels[fetched[-2]] * scale + self.nested.offset[0]
        return Decoded([self.levels[(fetched[i // 8] >> 4 * (i % 8 ^ 1)) & 15] for i in range(count)], scale)
