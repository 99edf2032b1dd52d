"""Elementwise functions joined into one, and the algebra of views that joining them takes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch_keel import lang as k
from torch_keel.lang.encoding import decode, encode
from torch_keel.plans.view import View, merged

Ref = tuple[int, int]  # a term's number and which of its results; or INPUT and an input's number; or LEADING
INPUT = -1
LEADING = (-2, 0)  # all the values that a kernel puts before the inputs, such as a reduction's state


class Term(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Ref, ...]
    cost: float


@dataclass(frozen=True)
class Stored:
    """What storing a value and loading it again would give, so that fused ops round as separate ones do."""

    written: k.Element
    read: k.Element

    def __call__(self, x: Any) -> Any:
        if getattr(x, "op", None) in ("add", "sub", "mul", "div") and x.type.is_float:
            x.detail = True  # exact: the driver must not contract or reassociate it with the next op
        if self.read is self.written and self.written is not k.float16:
            return k.rounded(x, self.read)
        words = encode([x], self.written)
        if self.written is k.float16:
            # NVIDIA's compiler sees through the conversions and contracts the halves. It cannot know this zero.
            words = [words[0] | k.cast(k.group_id() < 0, k.u32)]
        if self.written is k.complex64 and not self.read.part:  # its words are half as wide as those of int64
            words = [k.cast(words[0], k.u64) | k.cast(words[1], k.u64) << 32]
        elif self.read is k.complex64 and not self.written.part:
            words = [k.cast(words[0], k.u32), k.cast(words[0] >> 32, k.u32)]
        return decode(words, self.read, 1)[0]


@dataclass(frozen=True)
class Formula:
    """Equal formulas share a kernel."""

    terms: tuple[Term, ...]
    results: tuple[Ref, ...]
    inputs: int

    def __call__(self, *values: Any) -> tuple[Any, ...]:
        split = len(values) - self.inputs
        found: dict[int, Any] = {INPUT: values[split:]}

        def value(ref: Ref) -> Any:
            result = found[ref[0]]
            return result[ref[1]] if isinstance(result, tuple) else result

        for number, term in enumerate(self.terms):
            args = [each for ref in term.args for each in (values[:split] if ref == LEADING else [value(ref)])]
            found[number] = term.function(*args)
        return tuple(map(value, self.results))


def place(view: View) -> tuple[Any, ...]:
    """Views of one shape with equal places have the same bytes at each coordinate."""
    return view.slot, view.offset, view.element.size, tuple(s * (n > 1) for s, n in zip(view.strides, view.shape))


def carried(view: View, known: View, wanted: View) -> View | None:
    """`view` goes with `known`, coordinate by coordinate. This goes with `wanted`, another view of that memory.

    None if `wanted` reaches elements that `known` lacks, or if no strides would do.
    """
    view, known = view.permute(known.order), known.permute(known.order)
    sizes, (units, steps) = merged(known.shape, known.strides, view.strides)
    overlaps = 0 in units or any(outer < size * unit for outer, size, unit in zip(units, sizes[1:], units[1:]))
    start, odd = divmod(wanted.offset - known.offset, known.element.size)
    if overlaps or odd or start < 0 or wanted.element.size != known.element.size:
        return None
    reach, distances = [0] * len(sizes), []
    for distance, times in [(start, 1), *((s * (n > 1), n - 1) for s, n in zip(wanted.strides, wanted.shape))]:
        distances.append(0)
        for axis, unit in enumerate(units):
            count, distance = divmod(distance, unit)
            reach[axis] += count * times
            distances[-1] += count * steps[axis]
        if distance:
            return None
    inside = all(last < size for last, size in zip(reach, sizes))
    return view.restride(wanted.shape, distances[1:], distances[0]) if inside else None


@dataclass(frozen=True)
class Body:
    """A formula with its operands. All its views have one shape. Its first results go to its outputs."""

    terms: tuple[Term, ...]
    results: tuple[Ref, ...]
    inputs: tuple[Any, ...]
    outputs: tuple[View, ...] = ()

    @classmethod
    def calling(cls, function: Any, outputs: Sequence[View], inputs: Sequence[Any], cost: float, led: bool) -> Body:
        term = Term(function, (*[LEADING] * led, *((INPUT, i) for i in range(len(inputs)))), cost)
        return cls((term,), tuple((0, i) for i in range(len(outputs))), tuple(inputs), tuple(outputs))

    @classmethod
    def passing(cls, inputs: Sequence[Any]) -> Body:
        return cls((), tuple((INPUT, i) for i in range(len(inputs))), tuple(inputs))

    @property
    def formula(self) -> Formula:
        return Formula(self.terms, self.results, len(self.inputs))

    @property
    def cost(self) -> float:
        return sum(term.cost for term in self.terms)

    @property
    def loads(self) -> list[View]:
        return [x for x in self.inputs if isinstance(x, View)]

    def carried(self, known: View, wanted: View) -> Body | None:
        """The same work in the coordinates of `wanted`. `known` is one of its views."""
        operands: Any = [carried(x, known, wanted) if isinstance(x, View) else x for x in (*self.inputs, *self.outputs)]
        if any(new is None and old is not None for new, old in zip(operands, (*self.inputs, *self.outputs))):
            return None
        split = len(self.inputs)
        return replace(self, inputs=tuple(operands[:split]), outputs=tuple(operands[split:]))

    def after(self, first: Body, stores_both: bool) -> Body:
        """Takes from `first`, in registers, what it would have loaded from that one's outputs."""
        terms, inputs, refs = list(first.terms), list(first.inputs), {LEADING: LEADING}
        stored = {place(view): (ref, view.element) for ref, view in zip(first.results, first.outputs)}
        loaded = {(place(x), x.element): i for i, x in enumerate(inputs) if isinstance(x, View)}
        for i, x in enumerate(self.inputs):
            if isinstance(x, View) and place(x) in stored:
                ref, element = stored[place(x)]
                refs[INPUT, i] = (len(terms), 0)
                terms.append(Term(Stored(element, x.element), (ref,), 0))
            elif isinstance(x, View) and (place(x), x.element) in loaded:
                refs[INPUT, i] = (INPUT, loaded[place(x), x.element])
            else:
                refs[INPUT, i] = (INPUT, len(inputs))
                inputs.append(x)
        shift = len(terms)

        def moved(ref: Ref) -> Ref:
            return refs[ref] if ref[0] < 0 else (ref[0] + shift, ref[1])

        terms += [term._replace(args=tuple(map(moved, term.args))) for term in self.terms]
        mine = set(map(place, self.outputs))
        kept = [pair for pair in zip(first.results, first.outputs) if stores_both and place(pair[1]) not in mine]
        results = (*(ref for ref, _ in kept), *map(moved, self.results))
        return Body(tuple(terms), results, tuple(inputs), (*(view for _, view in kept), *self.outputs))

    def pruned(self, is_needed: Callable[[View], bool]) -> Body:
        """Without the outputs that nobody needs, and whatever served only them. One output always stays."""
        results, outputs = self.results, self.outputs
        if outputs:
            results, outputs = zip(
                *([x for x in zip(results, outputs) if is_needed(x[1])] or [(results[0], outputs[0])])
            )
        used = set(results)
        numbers = {ref[0] for ref in used}
        for number in reversed(range(len(self.terms))):
            if number in numbers:
                used.update(self.terms[number].args)
                numbers.update(ref[0] for ref in self.terms[number].args)
        terms = sorted(number for number in numbers if number >= 0)
        inputs = sorted(ref[1] for ref in used if ref[0] == INPUT)
        return self._renumbered(terms, inputs, results, outputs)

    def led_by(self, first: int) -> Body:
        inputs = [first, *(i for i in range(len(self.inputs)) if i != first)]
        return self._renumbered(list(range(len(self.terms))), inputs, self.results, self.outputs)

    def _renumbered(self, terms: list[int], inputs: list[int], results: Any, outputs: Any) -> Body:
        def moved(ref: Ref) -> Ref:
            if ref == LEADING:
                return ref
            return (INPUT, inputs.index(ref[1])) if ref[0] == INPUT else (terms.index(ref[0]), ref[1])

        kept = tuple(self.terms[i]._replace(args=tuple(map(moved, self.terms[i].args))) for i in terms)
        return Body(kept, tuple(map(moved, results)), tuple(self.inputs[i] for i in inputs), outputs)
