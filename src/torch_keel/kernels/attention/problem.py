"""What is to be computed, and which weights dropout keeps."""

from __future__ import annotations

from typing import NamedTuple

from torch_keel import lang as k
from torch_keel.kernels.attention.flex import Flex
from torch_keel.kernels.random import philox
from torch_keel.lang import Buffer, Number, Value
from torch_keel.plans.view import View

_GOLDEN = 0x9E3779B9  # 2^32 over the golden ratio
_MIXERS = (0x7FEB352D, 0x846CA68B)  # Chris Wellons's "lowbias32"


class Dropout(NamedTuple):
    """Philox gives each query a salt, and a short hash of that and the key's number decides on each weight.

    So a weight costs the same whether a kernel walks along keys or along queries. Philox alone is cheap in only one
    direction, that of the four words which it makes at once.
    """

    seed: Value | Buffer  # the number itself, or a buffer that holds it
    threshold: Value
    boost: Number

    def salt(self, query: Value) -> Value:
        """Queries are numbered by image, key head, position and then head of the group."""
        seed = self.seed[0] if isinstance(self.seed, Buffer) else self.seed
        return philox.block(k.cast(seed, k.u64), query)[0]

    def keeps(self, salt: Value, key: Value) -> Value:
        bits = salt + k.cast(key, k.u32) * _GOLDEN
        bits = (bits ^ bits >> 16) * _MIXERS[0]
        return (bits ^ bits >> 15) * _MIXERS[1] >= self.threshold


class Attention(NamedTuple):
    """Queries are [image, key head, head of its group, position, feature]; keys and values have a group of 1."""

    query: View
    key: View
    value: View
    mask: View | None  # broadcast to the scores: added to them, or, if boolean, whether each counts
    causal: bool
    scale: float
    dropout: float
    seed: k.Scalar | View | None  # a Scalar in the forward pass, and the view that it was saved in going backward
    flex: Flex | None = None

    @property
    def scores(self) -> tuple[int, ...]:
        return (*self.query.shape[:-1], self.key.shape[-2])

    def number(self, value: float) -> k.Scalar:
        return k.Scalar(value, self.query.element.type)

    def dropping(self) -> Dropout | None:
        if not self.dropout:
            return None
        threshold = k.passed(k.Scalar(min(round(self.dropout * 2**32), 2**32 - 1), k.u32))
        assert isinstance(self.seed, View | k.Scalar)
        return Dropout(k.passed(self.seed), threshold, 1 / (1 - self.dropout) if self.dropout < 1 else 0.0)
