"""Runs a graph's nodes as eager ops. That suits sizes that seldom come again, since each op's templates serve them."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from torch import Tensor, fx, nn
from torch.fx.experimental.symbolic_shapes import free_symbols

_WINDOW, _REGULAR = 128, 8  # calls. Planning one set of sizes costs as much as some dozens of eager runs


def written_out(
    nodes: Sequence[fx.Node], inputs: Sequence[fx.Node], outputs: Sequence[fx.Node]
) -> Callable[[list[Any]], list[Any]]:
    """A function with a line for each node. It empties its list of inputs, so that each dies with its last use."""
    graph = fx.Graph()
    given = graph.placeholder("given")
    copies = {node: graph.call_method("pop", (given,)) for node in reversed(inputs)}
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output([copies[node] for node in outputs])
    return fx.GraphModule(nn.Module(), graph).forward  # type: ignore[no-any-return]


class Sizes:
    """Watches the sizes that PyTorch has left open in some inputs, for the sets that are worth a plan."""

    def __init__(self, inputs: Sequence[fx.Node]) -> None:
        self._watched, seen = [], set[object]()
        for place, node in enumerate(inputs):
            value = node.meta.get("val")
            if hasattr(value, "shape") or hasattr(value, "node"):
                symbols = set(free_symbols(getattr(value, "shape", value)))  # type: ignore[arg-type]
                self._watched += [place] * (not symbols <= seen)
                seen |= symbols
        self._recent: deque[Hashable] = deque()
        self._counts: Counter[Hashable] = Counter()
        self._regulars: deque[Hashable] = deque(maxlen=_WINDOW // 4)

    def are_regular(self, inputs: Sequence[Any]) -> bool:
        """True of the first set, and of those that have made up a good share of recent calls."""
        sizes = tuple([x.shape if isinstance(x := inputs[place], Tensor) else x for place in self._watched])
        if sizes in self._regulars:
            return True
        self._counts[sizes] += 1
        self._recent.append(sizes)
        if len(self._recent) > _WINDOW:
            self._counts -= {self._recent.popleft(): 1}  # type: ignore[arg-type]
        if self._regulars and self._counts[sizes] < _REGULAR:
            return False
        self._regulars.append(sizes)
        return True
