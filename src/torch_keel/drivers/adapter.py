"""What a GPU offers, as plain data."""

from __future__ import annotations

from dataclasses import dataclass

KINDS = ("discrete", "integrated", "virtual", "other", "software")  # best first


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
    features: frozenset[str] = frozenset()  # optional ones, named in `instance`
    subgroup_size: int = 1
    vendor: int = 0  # its PCI number
    cores: int = 0  # multiprocessors or compute units, where the driver says
    shared_memory: int = 16384
    max_invocations: int = 128
    max_groups: int = 65535
    max_allocation: int = 2**30
    max_allocations: int = 4096
    push_bytes: int = 128
    matrix_shapes: tuple[tuple[int, int, int], ...] = ()  # m, n, k: float16 operands, float32 sums
    cache_key: str = ""  # changes with the driver's build
