"""What a GPU offers, as plain data."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

from torch_keel.lang.target import MatrixLayout

KINDS = ("discrete", "integrated", "virtual", "other", "software")  # best first
Shapes = tuple[tuple[int, int, int], ...]  # m, n and k of each kind of matrix product

# What each feature is of no use without. One that others need comes before them.
_NEEDS = {
    "int64_atomics": {"int64"},
    "matrices": {"float16", "subgroups"},
    "bfloat16_matrices": {"matrices"},
    "matrix_elements": {"matrices"},
}


@dataclass(frozen=True)
class Adapter:
    """A device as its driver describes it, before it is opened."""

    position: int  # in the loader's list
    name: str
    kind: str
    driver: str
    api_version: str
    uuid: str
    missing: tuple[str, ...] = ()  # required features that it lacks
    memory: int = 0
    features: frozenset[str] = frozenset()  # the optional ones that Keel uses
    withheld: tuple[tuple[str, str], ...] = ()  # those that it has and Keel does not use, each with the reason
    # Ways of its driver's that Keel works round. "mesa_bugs" and "translated" are explained in `lang.target`, and
    # "slow_matrices" are good only for tests.
    traits: frozenset[str] = frozenset()
    subgroup_size: int = 1
    registers: int = 128
    vendor: int = 0  # PCI numbers
    model: int = 0
    cores: int = 0  # multiprocessors or compute units, where the driver says
    shared_memory: int = 16384
    max_invocations: int = 128
    max_subgroups: int | None = None  # in a workgroup that uses them
    max_groups: int = 65535
    max_allocation: int = 2**30
    max_allocations: int = 4096
    push_bytes: int = 128
    matrix_shapes: Shapes = ()  # with float16 operands and float32 sums
    matrix_layout: MatrixLayout | None = None
    cache_key: str = ""  # changes with the driver's build
    api: str = "Vulkan"
    bindings: int = 0  # see `lang.target`

    @property
    def offered(self) -> frozenset[str]:
        return self.features | {name for name, _ in self.withheld}

    def without(self, names: Iterable[str], reason: str) -> Adapter:
        """The same device, less some features and those that need them."""
        kept = set(self.features).difference(names)
        for name, needs in _NEEDS.items():
            if not needs <= kept:
                kept.discard(name)
        return replace(
            self,
            features=frozenset(kept),
            withheld=(*self.withheld, *((name, reason) for name in sorted(self.features - kept))),
            subgroup_size=self.subgroup_size if "subgroups" in kept else 1,
            matrix_shapes=self.matrix_shapes if "matrices" in kept else (),
            matrix_layout=self.matrix_layout if "matrix_elements" in kept else None,
        )
