"""The fused kernels: one forward, and two backward, so that each gradient has one writer and needs no atomics."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import NamedTuple

from torch_keel import lang as k
from torch_keel.kernels.attention.engine import Job, Table, Tile
from torch_keel.kernels.attention.flex import Modifiers, Reader
from torch_keel.kernels.attention.operands import Operand, Rows
from torch_keel.kernels.attention.problem import Dropout
from torch_keel.kernels.general.coordinates import Strided, ceil_div
from torch_keel.lang import Buffer, Condition, Number, QuickDivisor, Size, State, Value, Values, maths


class Scoring(NamedTuple):
    """What every kernel needs in order to compute the scores."""

    query: Operand
    key: Operand
    value: Operand
    mask: Operand | None
    dropout: Dropout | None
    scale: Number
    causal: bool
    heads: QuickDivisor  # of keys, in one image
    group: QuickDivisor | int
    queries: Size  # rows: the positions of all heads in a group
    keys: Size
    flex: Modifiers | None


class Share(NamedTuple):
    """A launch's own rows, in tiles, and into how many parts the other side's rows are split."""

    start: Size
    end: Size
    tiles: QuickDivisor
    splits: QuickDivisor | int
    visits: Strided | None  # see `flex.visits`. With none, every tile is visited


class _Visit(NamedTuple):
    """A streamed tile: its first row, that of the next one, and whether flex attention's mask is needed in it."""

    at: Value
    then: Value
    is_partial: Condition


def exp(x: Value) -> Value:
    """By the device's own exp2. That is close enough for x <= 0, since its error grows only as the result shrinks."""
    with k.exact():
        return k.native("exp2", x * math.log2(math.e))


def finite(peak: Value) -> Value:
    """What to take from the scores, so that a query that may see no key has weights of zero."""
    return k.where(peak == -math.inf, 0.0, peak)


def reciprocal(total: Value) -> Value:
    return k.where(total == 0, 1.0, 1 / total)


def log_sum(peak: Value, total: Value) -> Value:
    return finite(peak) + maths.log(k.where(total == 0, 1.0, total))


class _Work:
    """A workgroup's part: a tile of rows of one head, against one split of the other side."""

    def __init__(self, s: Scoring, share: Share, tile: Tile, job: Job, owns_keys: bool) -> None:
        self._s, self._share, self._tile, self._owns_keys = s, share, tile, owns_keys
        self.engine = tile.engine(tile, job)
        rest, index = divmod(k.group_id(), share.tiles)
        self._head, self.split = divmod(rest, share.splits)
        self._place = (*divmod(self._head, s.heads), self.split)
        if s.causal:  # long and short tiles in turns, so that every slice of the launch takes about as long
            index = k.where(index & 1 == 0, k.size_of(share.tiles) - 1 - index // 2, index // 2)
        self.first = share.start + index * tile.rows
        self.rows = [self.first + row for row in self.engine.rows]

        start: Size = 0
        end = s.queries if owns_keys else s.keys
        if s.causal and owns_keys:
            start = self._first_query(self.first)
        elif s.causal:
            end = self._keys_seen(k.least(self.first + tile.rows, share.end) - 1)
        each = (ceil_div(end - start, tile.columns) + k.size_of(share.splits) - 1) // share.splits * tile.columns
        self.start = start + self.split * each
        self.end: Size = k.least(self.start + each, end)
        if share.visits:
            self._list = (*self._place[:2], self.first // tile.rows)
            count = k.cast(share.visits.get([*self._list, 0]), k.index_type())
            each = (count + k.size_of(share.splits) - 1) // share.splits
            self._visited = self.split * each, k.least((self.split + 1) * each, count)
            self.end = end
            self.start = self._listed(share.visits, self._visited[0])[0]

    def _listed(self, visits: Strided, i: Value) -> tuple[Value, Value]:
        """The first row of a tile that is visited, and whether it is partial. Past the last, that row is the end."""
        entry = k.cast(visits.get([*self._list, i + 1], i < self._visited[1]), k.index_type())
        return k.where(i < self._visited[1], (entry >> 1) * self._tile.columns, self.end), entry & 1 == 1

    @contextmanager
    def visits(self) -> Iterator[_Visit]:
        """The loop over streamed tiles."""
        if not self._share.visits:
            with k.loop(self.start, self.end, self._tile.columns) as at:
                yield _Visit(at, at + self._tile.columns, True)
            return
        upcoming = k.var(self._listed(self._share.visits, self._visited[0]))
        with k.loop(*self._visited) as i:
            at, is_partial = upcoming.value
            upcoming.value = self._listed(self._share.visits, i + 1)
            yield _Visit(at, upcoming.value[0], is_partial)

    def _keys_seen(self, query: Value) -> Size:
        s = self._s
        return k.least(query // s.group + 1, s.keys) if s.causal else s.keys

    def _first_query(self, key: Value) -> Size:
        s = self._s
        return k.least(key, s.queries // s.group) * k.size_of(s.group) if s.causal else 0

    def of_queries(self, operand: Operand) -> Rows:
        return Rows(operand, self._place, self._s.group, self._s.queries)

    def of_keys(self, operand: Operand) -> Rows:
        return Rows(operand, self._place, 1, self._s.keys)

    def result(self, operand: Operand) -> Rows:
        return Rows(operand, self._place, self._s.group, self._share.end, self._share.start)

    def salt(self, query: Value) -> Value:
        """With no dropout, it is never used."""
        return self._s.dropout.salt(self._head * self._s.queries + query) if self._s.dropout else k.const(0, k.u32)

    def _masks(self, operand: Operand, at: Value) -> Table:
        mask, columns = self.of_queries(operand), [at + column for column in self.engine.columns]
        width = 1 if self._owns_keys else min(self.engine.run, mask.width)
        found: dict[int, list[Value]] = {}  # a mask that is broadcast has the same offset again and again

        def read(query: Value, key: Value) -> list[Value]:
            key = k.least(key, self._s.keys - width)
            offset = id(mask.offset(k.least(query, mask.end - 1), key))
            if offset not in found:
                found[offset] = mask.nearest(query, key, width)
            return found[offset]

        if self._owns_keys:
            return [[read(column, row)[0] for column in columns] for row in self.rows]
        return [[x for column in columns[::width] for x in read(row, column)] for row in self.rows]

    def _modified(self, flex: Modifiers, function: Callable[..., Value], at: Value, *tables: Table) -> Table:
        """`function(reader, position, *numbers)` for each score. Those past an edge take the last position."""
        s, (image, key_head, _), reader = self._s, self._place, Reader(flex.captured)

        def position(row: Value, column: Value) -> Values:
            query, key = (at + column, row) if self._owns_keys else (row, at + column)
            query, member = divmod(k.least(query, s.queries - 1), s.group)
            head = key_head * k.size_of(s.group) + member
            return [k.cast(x, k.i32) for x in (image, head, query, k.least(key, s.keys - 1))]

        results = [
            [function(reader, position(row, column), *numbers) for column, *numbers in zip(self.engine.columns, *lines)]
            for row, *lines in zip(self.rows, *tables)
        ]
        reader.report()
        return results

    def products(self, owned: object, streamed: object) -> Table:
        return [[x * self._s.scale for x in some] for some in self.engine.products(owned, streamed)]

    def slopes(self, grad_scores: Table, products: Table, scores: Table, at: Value) -> Table:
        """The gradients of the products, from those of the scores."""
        if not (flex := self._s.flex) or not (slope := flex.slope):
            return grad_scores

        def pulled_back(reader: Reader, position: Values, grad: Value, product: Value, score: Value) -> Value:
            return k.where(score == -math.inf, 0.0, slope(reader, product, *position, grad))

        return self._modified(flex, pulled_back, at, grad_scores, products, scores)

    def scores(self, scores: Table, visit: _Visit) -> Table:
        """From the products."""
        s, tile, columns, at = self._s, self._tile, self.engine.columns, visit.at
        if flex := s.flex:
            masked = k.var(self._modified(flex, flex.modified, at, scores))
            with k.when(visit.is_partial):
                masked.value = self._modified(flex, flex.masked, at, masked.value)
            scores = masked.value
        if s.mask:
            join = (lambda x, m: k.where(m, x, -math.inf)) if s.mask.buffer.type is k.boolean else operator.add
            scores = [list(map(join, *pair)) for pair in zip(scores, self._masks(s.mask, at))]

        # The columns that each row sees, and whether this tile has any others.
        seen: list[tuple[Size, Value]]
        if self._owns_keys:
            seen = [(self._first_query(row) - at, s.queries - at) for row in self.rows]
            at_edge = (at < self._first_query(self.first + tile.rows - 1)) | (at + tile.columns > s.queries)
        else:
            seen = [(0, self._keys_seen(row) - at) for row in self.rows]
            at_edge = at + tile.columns > self._keys_seen(self.first)
        held, bounded = k.var(scores), self._owns_keys and s.causal
        with k.when(at_edge):
            held.value = [
                [k.where((j < end) & (not bounded or j >= start), x, -math.inf) for x, j in zip(some, columns)]
                for some, (start, end) in zip(scores, seen)
            ]
        return list(held.value)

    def dropped(self, table: Table, salts: Values, at: Value) -> Table:
        """With zeros for what is dropped. The rest is not boosted."""
        dropout, columns = self._s.dropout, self.engine.columns
        if not dropout:
            return table
        if self._owns_keys:
            kept = [[dropout.keeps(salt, row) for salt in salts] for row in self.rows]
        else:
            kept = [[dropout.keeps(salt, at + column) for column in columns] for salt in salts]
        return [[k.where(keep, x, 0.0) for keep, x in zip(*pair)] for pair in zip(kept, table)]

    def boosted(self, x: Number) -> Number:
        return x * self._s.dropout.boost if self._s.dropout else x

    def put_each(self, target: Rows, values: Values, wanted: Condition = True) -> None:
        """Writes a number for each row."""
        for row, value in zip(self.rows, values):
            target.put(row, 0, [value], (self.engine.seat == 0) & (row < self._share.end) & wanted)


def attend(
    s: Scoring, share: Share, out: Operand, saved: Sequence[Operand], seed: Buffer | None, *, tile: Tile, job: Job
) -> None:
    """`saved` is the log-sums and the peaks, as far as they are wanted.

    If the work is split, it is the peaks and the totals instead, and `out` is not divided by the totals.
    """
    work = _Work(s, share, tile, job, owns_keys=False)
    engine, sources = work.engine, [work.of_keys(s.key), work.of_keys(s.value)]
    engine.begin(sources, work.start)
    queries, salts = engine.own(work.of_queries(s.query), work.first), [work.salt(row) for row in work.rows]
    peaks, totals = (k.var([initial] * len(work.rows)) for initial in (-math.inf, 0.0))
    sums = engine.zeros(out.features)
    with work.visits() as visit:
        keys, values = engine.stream(sources, visit.at, visit.then, work.end)
        scores, before = work.scores(work.products(queries, keys), visit), peaks.value
        # A NaN may be passed over here, but it reaches the totals.
        peaks.value = now = engine.across([reduce(k.greatest, *pair) for pair in zip(scores, before)], k.greatest)
        factors = [exp(old - finite(peak)) for old, peak in zip(before, now)]
        weights = [[exp(x - finite(peak)) for x in some] for some, peak in zip(scores, now)]
        totals.value = [sum(some, total * factor) for some, total, factor in zip(weights, totals.value, factors)]
        engine.accumulate(sums, work.dropped(weights, salts, visit.at), values, factors)

    whole = engine.across(totals.value, operator.add)
    notes: Table
    if isinstance(share.splits, QuickDivisor):
        scales, notes = [work.boosted(1.0)] * len(whole), [peaks.value, whole]
    else:
        scales = [work.boosted(reciprocal(total)) for total in whole]
        notes = [list(map(log_sum, peaks.value, whole)), peaks.value] if saved else []
    engine.store(sums, scales, work.result(out), work.first)
    for operand, numbers in zip(saved, notes):
        work.put_each(work.result(operand), numbers)
    if seed is not None and s.dropout and isinstance(s.dropout.seed, Value):
        with k.when(k.global_id() == 0):
            seed[0] = s.dropout.seed


def _row_products(work: _Work, left: Rows, right: Rows) -> State:
    engine, width = work.engine, min(left.width, right.width)
    sums = k.var([0.0] * len(work.rows))
    with k.loop(engine.seat * width, left.features, engine.seats * width) as feature:
        pairs = [zip(left.nearest(row, feature, width), right.nearest(row, feature, width)) for row in work.rows]
        sums.value = [sum((a * b for a, b in some), total) for some, total in zip(pairs, sums.value)]
    return engine.across(sums.value, operator.add)


def query_gradient(s: Scoring, share: Share, grad: Operand, given: Sequence[Operand], *, tile: Tile, job: Job) -> None:
    """It also writes each query's mean, under the weights, of their gradients. The keys' kernel needs that."""
    work = _Work(s, share, tile, job, owns_keys=False)
    engine, sources = work.engine, [work.of_keys(s.key), work.of_keys(s.value)]
    grad_out, log_sums, all_means, out, *grad_log_sums = map(work.of_queries, given)
    engine.begin(sources, work.start)
    means = _row_products(work, grad_out, out)
    for grads in grad_log_sums:
        means = tuple(mean - grads.nearest(row)[0] for mean, row in zip(means, work.rows))
    work.put_each(all_means, means, work.split == 0)
    logs, salts = [log_sums.nearest(row)[0] for row in work.rows], [work.salt(row) for row in work.rows]
    queries, above = engine.own(work.of_queries(s.query), work.first), engine.own(grad_out, work.first)
    sums = engine.zeros(grad.features)
    with work.visits() as visit:
        keys, values = engine.stream(sources, visit.at, visit.then, work.end)
        scores = work.scores(products := work.products(queries, keys), visit)
        grad_weights = work.dropped(engine.products(above, values), salts, visit.at)
        grad_scores = [
            [exp(x - log) * (work.boosted(g) - mean) for x, g in zip(some, grads)]
            for some, grads, log, mean in zip(scores, grad_weights, logs, means)
        ]
        engine.accumulate(sums, work.slopes(grad_scores, products, scores, visit.at), keys)
    engine.store(sums, [s.scale] * len(work.rows), work.result(grad), work.first)


class _Notes:
    """Hands each streamed query's log-sum, mean and salt to the whole workgroup, and fetches the next meanwhile.

    There are two copies, so the barriers in an engine's `products` are all that it takes.
    """

    def __init__(self, work: _Work, tile: Tile, sources: Sequence[Rows], salted: bool) -> None:
        self._work, self._columns, self._sources = work, tile.columns, sources
        self._arrays = [k.shared(type_, 2 * tile.columns, 4) for type_ in (k.f32, k.f32, k.u32)[: 2 + salted]]
        self._copy, self._next = k.var(0, k.i32), k.var(self._fetch(work.start))

    def _fetch(self, at: Value) -> list[Value]:
        return [source.nearest(at + k.local_id() % self._columns)[0] for source in self._sources]

    def write(self, at: Value, then: Value) -> None:
        self._copy.value ^= self._columns
        with k.when(k.local_id() < self._columns):
            for array, value in zip(self._arrays, (*self._next.value, self._work.salt(at + k.local_id()))):
                array[self._copy.value + k.local_id()] = value
        self._next.value = self._fetch(then)

    def read(self) -> list[list[Value]]:
        engine, copy = self._work.engine, self._copy.value
        firsts = engine.columns[:: engine.run]
        found = [[x for first in firsts for x in array.load(copy + first, engine.run)] for array in self._arrays]
        return [*found, []][:3]


def key_gradients(
    s: Scoring,
    share: Share,
    grad_key: Operand | None,
    grad_value: Operand | None,
    given: Sequence[Operand],
    *,
    tile: Tile,
    job: Job,
) -> None:
    """Either gradient may be None, when the two together would not fit in registers."""
    work = _Work(s, share, tile, job, owns_keys=True)
    grad_out, *numbers = map(work.of_queries, given)
    engine, sources = work.engine, [work.of_queries(s.query), grad_out]
    engine.begin(sources, work.start)
    notes, keys = _Notes(work, tile, numbers, bool(s.dropout)), engine.own(work.of_keys(s.key), work.first)
    values = grad_key and engine.own(work.of_keys(s.value), work.first)
    key_sums, value_sums = (grad and engine.zeros(grad.features) for grad in (grad_key, grad_value))
    with work.visits() as visit:
        notes.write(visit.at, visit.then)
        queries, above = engine.stream(sources, visit.at, visit.then, work.end)
        scores = work.scores(products := work.products(keys, queries), visit)
        grad_weights = grad_key and engine.products(values, above)
        logs, means, salts = notes.read()
        weights = [[exp(x - log) for x, log in zip(some, logs)] for some in scores]
        kept = work.dropped(weights, salts, visit.at)
        if key_sums and grad_weights:
            grad_scores = [
                [work.boosted(g) * w_kept - w * mean for g, w_kept, w, mean in zip(*row, means)]
                if s.dropout
                else [w * (g - mean) for g, _, w, mean in zip(*row, means)]
                for row in zip(grad_weights, kept, weights)
            ]
            engine.accumulate(key_sums, work.slopes(grad_scores, products, scores, visit.at), queries)
        if value_sums:
            engine.accumulate(value_sums, kept, above)
    for grad, sums, factor in ((grad_key, key_sums, s.scale), (grad_value, value_sums, work.boosted(1.0))):
        if grad and sums:
            engine.store(sums, [factor] * len(work.rows), work.result(grad), work.first)
