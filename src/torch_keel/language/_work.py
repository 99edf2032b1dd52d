"""How much work an invocation does, worked out from its kernel's IR, so that the author need not say.

The figure serves to cut a launch into slices, whose speed is then measured. So it need only grow with the work.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch_keel.lang.ir import Block, Node

MOST_TRIPS = 30_000  # of all an invocation's loops together. It leaves room under `lang.target.MOST_TRIPS`
_ACCESS = 16  # the cost of a load or a store, where arithmetic costs 1
_ORDINARY_BODY = 2000  # a loop's iteration counts once for each time that it costs so much
_ACCESSES = ("load", "store", "atomic", "exchange", "barrier")
# A loop's length may depend on where an invocation is. It is tried at the first and last places, and at some between.
_SAMPLES = 8

_OPERATIONS: dict[str, Callable[..., int]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "xor", "lt", "le", "eq", "ne")},
    "and": operator.and_,
    "or": operator.or_,
    "udiv": lambda a, b: a // (b or 1),
    "umod": lambda a, b: a % (b or 1),
    "shl": lambda a, b: a << min(max(b, 0), 64),
    "shr": lambda a, b: a >> max(b, 0),
    "not": lambda a: not a if isinstance(a, bool) else ~a,
    "select": lambda condition, a, b: a if condition else b,
    "convert": int,
    "abs": abs,
    "min": min,
    "max": max,
}


class Loop(NamedTuple):
    """One of the author's loops. It runs `length` times, and `counter` goes up from zero."""

    length: Node
    counter: Node
    weight: int  # what one iteration counts as
    is_certain: bool  # every invocation comes to it


def reached(values: Collection[Node], ends: Container[int] = ()) -> list[Node]:
    """The values and all that they come from, each after its arguments, leaving out those whose ids are `ends`."""
    found: list[Node] = []
    seen: set[int] = set()
    stack = [(each, False) for each in values]
    while stack:
        node, is_ready = stack.pop()
        if is_ready:
            found.append(node)
        elif id(node) not in seen and id(node) not in ends:
            seen.add(id(node))
            stack += [(node, True), *((each, False) for each in node.args)]
    return found


@dataclass
class Work:
    """The cost of a block outside its loops, and those loops."""

    cost: int = 0
    loops: list[tuple[Loop, Work]] = field(default_factory=list)

    @classmethod
    def of(cls, block: Block, loops: Mapping[int, Loop]) -> Work:
        work = cls()
        for node in block.nodes:
            work.cost += _ACCESS if node.op in _ACCESSES else 1
            if id(node) in loops:
                work.loops.append((loops[id(node)], cls.of(node.detail[0], loops)))
            elif node.op in ("if", "loop"):
                for inner in (cls.of(each, loops) for each in node.detail if isinstance(each, Block)):
                    work.cost += inner.cost
                    work.loops += inner.loops
        return work

    def weight(self, copies: int = 1) -> int:
        """What one iteration with this body counts as. To start an inner loop counts as an iteration too."""
        return 1 + self.cost // (copies * _ORDINARY_BODY) + len(self.loops)

    def size(self) -> int:
        """The cost if each loop ran once."""
        return self.cost + sum(body.size() for _, body in self.loops)

    def all_loops(self) -> list[Loop]:
        return [each for loop, body in self.loops for each in (loop, *body.all_loops())]


class Estimate:
    """Works out a kernel's cost from its sizes. `places` are the nodes that say where an invocation is."""

    def __init__(self, work: Work, sizes: Sequence[Node], places: Sequence[Node]) -> None:
        self._work, self._sizes, self._places = work, sizes, places
        loops = work.all_loops()
        known = {id(each) for each in (*sizes, *places, *(loop.counter for loop in loops))}
        self._steps = {id(loop): reached([loop.length], known) for loop in loops}
        self.follows_data = not all(_can_compute(node) for steps in self._steps.values() for node in steps)

    def cost(self, *numbers: int) -> float:
        """Takes the values of the sizes, and then how far each place goes. Raises if the loops are surely too long."""
        given = dict(zip(map(id, self._sizes), numbers))
        costs = []
        for sample in range(_SAMPLES if self._work.loops else 1):
            values = given | {
                id(place): _between(extent, sample, number)
                for number, (place, extent) in enumerate(zip(self._places, numbers[len(self._sizes) :]))
            }
            cost, _, certain = self._measure(self._work, values, sample)
            if certain > MOST_TRIPS:
                raise RuntimeError(f"an invocation would loop about {certain:,} times. {TOO_LONG}")
            costs.append(cost)
        return float(max(costs))

    def _measure(self, work: Work, values: dict[int, int], sample: int) -> tuple[float, int, int]:
        """A block's cost and its iterations, and the iterations that no data and no branch can spare it."""
        cost, trips, certain = float(work.cost), 0, 0
        for loop, body in work.loops:
            steps = self._steps[id(loop)]
            is_known = all(map(_can_compute, steps))
            for node in steps if is_known else ():
                arguments = (values[id(each)] for each in node.args)
                values[id(node)] = node.detail if node.op == "const" else _OPERATIONS[node.op](*arguments)
            count = max(0, values[id(loop.length)]) if is_known else MOST_TRIPS
            values[id(loop.counter)] = _between(count, sample, len(values))
            inner_cost, inner_trips, _ = self._measure(body, values, sample)
            wanted = count * (loop.weight + inner_trips)
            cost += count * inner_cost * min(1, MOST_TRIPS / max(wanted, 1))  # past that, the kernel ends the loop
            trips += min(wanted, MOST_TRIPS)
            certain += count * loop.weight * (is_known and loop.is_certain)
        return cost, trips, certain


TOO_LONG = (
    f"The most is {MOST_TRIPS:,}, all its loops together. Share the work among more invocations, as `kl.group_range` "
    "does, or do it in several launches."
)


def _can_compute(node: Node) -> bool:
    return (node.op == "const" or node.op in _OPERATIONS) and not node.type.is_float


def _between(extent: int, sample: int, salt: int) -> int:
    """A place from 0 up to the extent: the first, the last, or one that differs with the salt."""
    fraction = sample if sample < 2 else (sample * 0.618 + (salt + 1) * sample * 0.414) % 1
    return int(fraction * max(extent - 1, 0))
