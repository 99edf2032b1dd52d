"""Attention from separate products and a softmax, for large heads.

Scores pass through memory, a tile of queries at a time, so that memory is still linear in the sequence.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch_keel import lang as k
from torch_keel.kernels.attention.problem import Attention, Dropout
from torch_keel.kernels.gemm.matmul import matmul, multiply, scaled_sum
from torch_keel.kernels.general.coordinates import ceil_div, pieces
from torch_keel.kernels.general.elementwise import copy, elementwise, fill
from torch_keel.kernels.general.normalize import Stage, normalize
from torch_keel.kernels.general.reduce import reduce
from torch_keel.kernels.general.reducers import Sum
from torch_keel.kernels.nn.softmax import Peak, first, weighted
from torch_keel.lang import State, Value, maths
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View, positions

_MOST_SCORES = 2**24  # in one tile
_CAUSAL_ROWS = 256  # at least, in a tile that skips the keys after its last query


class _Tile(NamedTuple):
    """Some queries of some heads, and how many keys they may see."""

    images: tuple[int, int]  # first and count
    heads: tuple[int, int]
    rows: tuple[int, int]
    keys: int

    def _of(self, view: View) -> View:
        return view.narrow(0, *self.images).narrow(1, *self.heads)

    def of_queries(self, view: View) -> View:
        return self._of(view).narrow(3, *self.rows)

    def of_keys(self, view: View) -> View:
        return self._of(view).narrow(3, 0, self.keys)

    def of_scores(self, view: View) -> View:
        return self.of_queries(view).narrow(4, 0, self.keys)


def _tiles(a: Attention) -> Iterator[_Tile]:
    if a.flex:
        raise k.UnsupportedError("its heads are too large for a workgroup")
    images, heads, group, length, keys = a.scores
    rows = min(length, max(_CAUSAL_ROWS, ceil_div(length, 1024) * 256) if a.causal and length > 512 else length)
    fit = max(1, _MOST_SCORES // (group * keys))
    rows = min(rows, fit if fit < 8 else fit // 8 * 8)
    steps = (max(1, fit // (rows * heads)), max(1, fit // rows), rows)
    cuts = [pieces(n, step) for n, step in zip((images, heads, length), steps)]
    for some_images in cuts[0]:
        for some_heads in cuts[1]:
            for some_rows in cuts[2]:
                yield _Tile(some_images, some_heads, some_rows, min(keys, sum(some_rows)) if a.causal else keys)


class _Scratch:
    """One tile's scores. Every tile uses the same memory."""

    def __init__(self, plan: Plan, a: Attention, element: k.Element) -> None:
        self._scores = positions(a.scores)
        self._memory = plan.empty((max(tile.of_scores(self._scores).numel for tile in _tiles(a)),), element)

    def of(self, tile: _Tile) -> View:
        like = tile.of_scores(self._scores)
        return self._memory.narrow(0, 0, like.numel).view(*like.shape)


def _score(product: Value, scale: Value, mask: Value | None, row: Value | None, column: Value | None) -> Value:
    score = product * scale
    if mask is not None:
        score = k.where(mask, score, -math.inf) if mask.type is k.boolean else score + k.cast(mask, score.type)
    return score if row is None or column is None else k.where(column <= row, score, -math.inf)


def _masking(a: Attention, tile: _Tile) -> list[object]:
    places = [positions(a.scores, (0, 0, 0, *steps)) if a.causal else None for steps in ((1, 0), (0, 1))]
    return [a.number(a.scale), *(view and tile.of_scores(view) for view in (a.mask, *places))]


def _dropping(a: Attention, tile: _Tile) -> list[object]:
    if not a.dropout:
        return [None] * 3
    _, heads, group, length, _ = a.scores
    queries = positions(a.scores, (heads * length * group, length * group, 1, group, 0))
    return [a.dropping(), tile.of_scores(queries), tile.of_scores(positions(a.scores, (0, 0, 0, 0, 1)))]


def _dropped(x: Value, dropout: Dropout | None, query: Value, key: Value) -> Value:
    return x if dropout is None else k.where(dropout.keeps(dropout.salt(query), key), x * dropout.boost, 0.0)


def _finite_peak(peak: Value) -> State:
    return (k.where(peak == -math.inf, 0.0, peak),)  # so a query that may see no key gives zeros


def _exponential(score: Value, dropout: Dropout | None, query: Value, key: Value, peak: Value) -> Value:
    return maths.exp(score - peak)


def _weight(score: Value, dropout: Dropout | None, query: Value, key: Value, peak: Value, total: Value) -> Value:
    return _dropped(maths.exp(score - peak) * (1 / total), dropout, query, key)


def _log_sum(total: Value, peak: Value) -> State:
    total = k.where(total == 0, 1.0, total)
    return total, peak + maths.log(total)


def forward(plan: Plan, out: View, log_sums: View | None, a: Attention) -> None:
    element, type_ = a.query.element, a.query.element.type
    scores = _Scratch(plan, a, k.holder(type_))
    weights = scores if element is k.holder(type_) else _Scratch(plan, a, element)
    stages = [Stage(Peak(type_), first, _finite_peak, 1), Stage(Sum(type_), _exponential, _log_sum, 1, recalls=1)]
    for tile in _tiles(a):
        multiply(plan, [scores.of(tile)], tile.of_queries(a.query), tile.of_keys(a.key), _score, _masking(a, tile))
        saving = [stages[0], stages[1]._replace(outputs=[tile.of_queries(log_sums)])] if log_sums else stages
        normalize(plan, saving, _weight, [weights.of(tile)], [scores.of(tile), *_dropping(a, tile)], [4])
        matmul(plan, tile.of_queries(out), weights.of(tile), tile.of_keys(a.value))


def _weight_again(product: Value, log_sum: Value, scale: Value, *masking: Value | None) -> Value:
    return maths.exp(_score(product, scale, *masking) - log_sum)


def _score_gradient(grad_weight: Value, weight: Value, mean: Value) -> Value:
    return weight * (grad_weight - mean)


def _through_dropout(grad_weight: Value, weight: Value, mean: Value, *dropping: Any) -> tuple[Value, Value]:
    return _score_gradient(_dropped(grad_weight, *dropping), weight, mean), _dropped(weight, *dropping)


def backward(plan: Plan, grads: list[View], grad_out: View, out: View, log_sums: View, a: Attention) -> None:
    """`grads` are the query's, the key's and the value's."""
    element, wide = a.query.element, k.holder(a.query.element.type)
    means = plan.empty((*out.shape[:-1], 1), wide)
    reduce(plan, Sum(wide.type), [means], [grad_out, out], [4], weighted)
    tiles, scratch = list(_tiles(a)), [_Scratch(plan, a, element) for _ in range(2)]
    in_parts = any(tile.rows[0] or tile.keys < a.scores[-1] for tile in tiles)
    sums = [fill(plan, plan.empty(each.shape, wide), 0) if in_parts else each for each in grads[1:]]
    for tile in tiles:
        weights, grad_scores = (each.of(tile) for each in scratch)
        query, above, mean = (tile.of_queries(view) for view in (a.query, grad_out, means))
        key, value = tile.of_keys(a.key), tile.of_keys(a.value)
        multiply(plan, [weights], query, key, _weight_again, [tile.of_queries(log_sums), *_masking(a, tile)])
        if a.dropout:
            multiply(plan, [grad_scores], above, value)
            elementwise(
                plan, _through_dropout, [grad_scores, weights], [grad_scores, weights, mean, *_dropping(a, tile)], 32
            )
        else:
            multiply(plan, [grad_scores], above, value, _score_gradient, [weights, mean])
        multiply(
            plan, [tile.of_queries(grads[0])], grad_scores, key.transpose(), scaled_sum, (a.number(a.scale), None, None)
        )
        for total, left, right, factor in zip(sums, (grad_scores, weights), (query, above), (a.scale, 1)):
            # A key's gradient sums over its group's heads as well as over the queries.
            target = tile.of_keys(total).select(2, 0)
            extras = (a.number(factor), target if in_parts else None, None)
            multiply(plan, [target], left.movedim(4, 2), right.movedim(4, 2), scaled_sum, extras, depth_axes=2)
    for grad, total in zip(grads[1:], sums):
        if total is not grad:
            copy(plan, grad, total)
