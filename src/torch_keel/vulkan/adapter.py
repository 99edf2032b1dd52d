"""What a GPU offers, as plain data."""

from __future__ import annotations

from dataclasses import dataclass

KINDS = ("discrete", "integrated", "virtual", "other", "software")  # best first

OPTIONAL_FEATURES = frozenset(
    {
        "float16",
        "float64",
        "float_atomics",
        "int64_atomics",
        "subgroups",
        "pinned_subgroups",
        "matrices",
        "bfloat16_matrices",
        "memory_budget",
        "timestamps",
        "statistics",
        "special_values16",
        "special_values32",
        "special_values64",
        "round_even16",
        "round_even32",
        "round_even64",
    }
)


@dataclass(frozen=True)
class Adapter:
    position: int  # in the loader's list
    name: str
    kind: str
    driver: str
    api_version: str
    uuid: str
    vendor_id: int
    missing: tuple[str, ...] = ()  # required features that it lacks
    memory: int = 0
    features: frozenset[str] = frozenset()
    subgroup_size: int = 1
    cores: int = 0  # multiprocessors or compute units, where the driver says
    shared_memory: int = 16384
    max_invocations: int = 128
    max_groups: int = 65535
    max_allocation: int = 2**30
    max_allocations: int = 4096
    push_bytes: int = 128
    matrix_shapes: tuple[tuple[int, int, int], ...] = ()  # m, n, k: float16 operands, float32 sums
    cache_key: str = ""  # changes with the driver's build
