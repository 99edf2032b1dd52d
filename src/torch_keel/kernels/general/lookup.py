"""Places in a table that are named by indices from data. Every gather and every scatter is one of these."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch_keel import lang as k
from torch_keel.kernels.general.coordinates import Run, dot
from torch_keel.kernels.general.runs import for_each_run, movable, run_width
from torch_keel.lang import Size, Value, Values
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import Shape, View, merged


@dataclass(frozen=True)
class Rule:
    """How an op treats an index that is negative or out of range."""

    error: type[Exception] = IndexError  # for one that is out of range
    wraps: bool = False  # a negative one counts from the end


class Key(NamedTuple):
    """The indices for one axis of the table, with that axis's number, size and stride."""

    indices: View
    axis: int
    size: int
    stride: int


class _TracedKey(NamedTuple):
    """A Key as a kernel's argument."""

    indices: Run
    axis: Size
    size: Size
    stride: Size


class Places(NamedTuple):
    """A Lookup as a kernel's argument."""

    table: Run
    keys: Sequence[_TracedKey]
    rule: Rule
    skipped: Value | None

    @property
    def in_runs(self) -> bool:
        """Whether the indices stay the same along the last axis."""
        return all(isinstance(step := key.indices.strides[-1], int) and step == 0 for key in self.keys)

    def find(self, at: Values, width: int = 1) -> list[tuple[Size, Value]]:
        """For neighbours along the last axis, the offset in the table and whether it may be used."""
        start = dot(at, self.table.strides)
        found = [(start + i * self.table.strides[-1], k.const(True, k.boolean)) for i in range(width)]
        for key in self.keys:
            checked = [self._check(k.cast(index, k.i64), key) for index in key.indices.load(at, width)]
            found = [(offset + i * key.stride, valid & good) for (offset, valid), (i, good) in zip(found, checked)]
        return found

    def _check(self, given: Value, key: _TracedKey) -> tuple[Value, Value]:
        index = k.where(given < 0, given + key.size, given) if self.rule.wraps else given
        inside = k.cast(index, k.u64) < k.cast(key.size, k.u64)
        wanted = k.const(True, k.boolean) if self.skipped is None else given != self.skipped
        with k.when(wanted & ~inside):
            message = "index {} is out of bounds for dimension {} with size {}"
            k.fault(self.rule.error, message, given, key.axis, key.size)
        return k.cast(k.where(inside, index, 0), k.index_type()), wanted & inside


@dataclass(frozen=True)
class Lookup:
    """For coordinates in `shape`, the table's element at `strides` times those, plus each key's index on its axis."""

    table: View
    shape: Shape
    strides: Shape
    keys: tuple[Key, ...]
    rule: Rule
    skipped: int | None = None  # an index that names no place

    @classmethod
    def along(cls, table: View, axis: int, index: View, rule: Rule) -> Lookup:
        """As `gather` has it: an index for each element, in place of one of its coordinates."""
        strides = (*table.strides[:axis], 0, *table.strides[axis + 1 :])
        return cls(table, index.shape, strides, (Key(index, axis, table.shape[axis], table.strides[axis]),), rule)

    @classmethod
    def slices(cls, table: View, indices: Mapping[int, View], rule: Rule, skipped: int | None = None) -> Lookup:
        """As `table[:, i, j]` has it. The indices have one shape, which goes first if their axes are apart."""
        axes, block = sorted(indices), next(iter(indices.values())).shape
        rest = [axis for axis in range(table.ndim) if axis not in indices]
        place = axes[0] if axes[-1] - axes[0] < len(axes) else 0

        def spliced(outer: Sequence[int], inner: Sequence[int]) -> Shape:
            return (*outer[:place], *inner, *outer[place:])

        shape = spliced([table.shape[axis] for axis in rest], block)
        views = {axis: view.restride(shape, spliced([0] * len(rest), view.strides)) for axis, view in indices.items()}
        keys = tuple(Key(views[axis], axis, table.shape[axis], table.strides[axis]) for axis in axes)
        return cls(table, shape, spliced([table.strides[axis] for axis in rest], [0] * len(block)), keys, rule, skipped)

    def walk(self, axes: Sequence[int], *views: View) -> tuple[Lookup, list[View]]:
        """This and some views of its shape over those axes alone, in that order, joined where they can be."""
        every = [self.strides, *(view.strides for view in (*views, *(key.indices for key in self.keys)))]
        shape, (own, *others) = merged([self.shape[a] for a in axes], *([each[a] for a in axes] for each in every))
        moved = others[len(views) :]
        keys = tuple(key._replace(indices=key.indices.restride(shape, each)) for key, each in zip(self.keys, moved))
        walked = [view.restride(shape, each) for view, each in zip(views, others)]
        return replace(self, shape=shape, strides=own, keys=keys), walked

    def places(self, width: int = 1) -> Places:
        sizes, strides = [key.size for key in self.keys], [key.stride for key in self.keys]
        run = Run.of(self.table.restride([*sizes, *self.shape], [*strides, *self.strides]), width)
        table = Run(k.passed(self.table), run.strides[len(sizes) :], run.vector)
        keys = [_TracedKey(Run.of(key.indices, width), *key[1:]) for key in self.keys]
        return Places(table, keys, self.rule, None if self.skipped is None else k.passed(k.Scalar(self.skipped, k.i64)))


def _gather(at: Values, width: int, out: Run, places: Places) -> None:
    if places.in_runs:
        ((offset, valid),) = places.find(at)
        out.store(at, places.table.read(offset, width, valid))
    else:
        out.store(at, [places.table.buffer.get(offset, valid) for offset, valid in places.find(at, width)])


def gather(plan: Plan, lookup: Lookup, out: View | None = None) -> View:
    """The elements that a lookup names, in its shape; zero for an index that it skips."""
    out = out or plan.empty(lookup.shape, lookup.table.element)
    if out.numel:
        lookup, (written,) = replace(lookup, table=movable(lookup.table)).walk(out.order, movable(out))
        width = run_width(lookup.shape, out.element)
        arguments = Run.of(written, width), lookup.places(width)
        for_each_run(plan, _gather, lookup.shape, width, *arguments, cost=16 * len(lookup.keys))
    return out
