"""Fits what a switched launch reaches into the bindings that there are.

Slabs that hold most of it are bound. If there are too many, the pieces in the others are gathered into scratch slabs
before the launch, and those that it may have written are put back afterwards.
"""

from __future__ import annotations

import bisect
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch_keel.drivers.errors import DriverError

_WIDEST = 16  # bytes in one access, which must stay aligned


class Piece(NamedTuple):
    """Some bytes of one slab."""

    start: int
    end: int
    is_written: bool


def _joined(pieces: Sequence[Piece]) -> Iterator[Piece]:
    aligned = sorted(Piece(start - start % _WIDEST, end + -end % _WIDEST, writes) for start, end, writes in pieces)
    run = aligned[0]
    for piece in aligned[1:]:
        if piece.start < run.end:
            run = Piece(run.start, max(run.end, piece.end), run.is_written or piece.is_written)
        else:
            yield run
            run = piece
    yield run


class Gathering:
    """The bindings are the slabs that are `kept`, and then scratch slabs of the given `sizes`."""

    def __init__(self, pieces: Sequence[Piece], bindings: int, largest: int) -> None:
        weights: Counter[int] = Counter()
        for start, end, _ in pieces:
            weights[start >> 32] += end - start
        self.sizes: list[int] = []
        self.moves: list[tuple[Piece, int, int]] = []  # each with the scratch slab that it goes to, and its place there
        # A slab that is bound as it is may be mostly other tensors, so gathering more of them can free a binding.
        for count in range(min(bindings, len(weights)), -1, -1):
            self.kept = {number: i for i, (number, _) in enumerate(weights.most_common(count))}
            if count < len(weights):
                self._pack([piece for piece in pieces if piece.start >> 32 not in self.kept], largest)
            if count + len(self.sizes) <= bindings:
                return
        raise DriverError(
            f"one launch reaches {sum(self.sizes):,} bytes, and WebGPU gives it {bindings} bindings of {largest:,}"
        )

    def _pack(self, pieces: Sequence[Piece], largest: int) -> None:
        self.sizes, self.moves = [0], []
        for piece in _joined(pieces):
            if self.sizes[-1] + piece.end - piece.start > largest:
                self.sizes.append(0)
            self.moves.append((piece, len(self.sizes) - 1, self.sizes[-1]))
            self.sizes[-1] += piece.end - piece.start

    def shift(self, address: int) -> int:
        """What to add to an address in a piece, for its high word to be its binding and its low word its offset."""
        if (number := address >> 32) in self.kept:
            return (self.kept[number] - number) << 32
        piece, scratch, at = self.moves[bisect.bisect_right(self.moves, address, key=lambda move: move[0].start) - 1]
        return ((len(self.kept) + scratch) << 32) + at - piece.start
