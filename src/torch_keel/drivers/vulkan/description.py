"""Decides, from a driver's report and from what is known of that driver, what Keel will use of a device."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from dataclasses import replace

from torch_keel.drivers.adapter import Adapter, Shapes
from torch_keel.drivers.makers import REGISTERS
from torch_keel.drivers.vulkan import known
from torch_keel.drivers.vulkan.features import REQUIRED
from torch_keel.drivers.vulkan.heaps import Heaps
from torch_keel.drivers.vulkan.report import Report
from torch_keel.settings import settings

OLDEST_VERSION = (1, 2)
_BEST_SUBGROUP = 32


def describe(position: int, report: Report, matrix_shapes: Callable[[str], Shapes]) -> Adapter:
    """`matrix_shapes` is called only if matrices would be used, since drivers have crashed in that query."""
    driver, version = f"{report.driver_name} {report.driver_info}".strip(), ".".join(map(str, report.api_version))
    adapter = Adapter(position, report.name, report.kind, driver, version, report.uuid)
    if report.api_version < OLDEST_VERSION:
        return replace(adapter, missing=("Vulkan 1.2",))

    facts, traits = known.facts_of(report), known.traits_of(report)
    subgroup_size = _subgroup_size(report, traits)
    features = {name for name in report.features if name not in REQUIRED and not name.startswith("denormals")}
    features |= {"half_conversion", *_denormal_modes(report)} | ({"timestamps"} if report.stamp_bits else set())
    layout = next((fact.matrix_layout for fact in facts if fact.matrix_layout), None)
    features |= {"matrix_elements"} if layout and "matrices" in features else set()
    missing = [name for name in REQUIRED if name not in report.features]
    adapter = replace(
        adapter,
        missing=(*missing, *["a compute queue"] * (report.stamp_bits is None)),
        memory=Heaps(report).size,
        features=frozenset(features if subgroup_size > 1 else features - {"subgroups"}),
        traits=traits,
        subgroup_size=subgroup_size,
        registers=REGISTERS.get(report.vendor, adapter.registers),
        vendor=report.vendor,
        model=report.device,
        cores=report.cores,
        shared_memory=report.shared_memory,
        max_invocations=report.max_invocations,
        max_subgroups=report.max_subgroups if "pinned_subgroups" in features else None,
        max_groups=report.max_groups,
        max_allocation=min(report.max_allocation, report.max_buffer or report.max_allocation),
        max_allocations=report.max_allocations,
        push_bytes=min(report.push_bytes, 256),
        matrix_layout=layout,
        cache_key=hashlib.sha256(report.build).hexdigest()[:16],
    ).without((), "it needs a feature that the device lacks")
    for fact in facts:
        adapter = adapter.without(fact.withholds, fact.what)
    return _with_matrices(adapter.without(settings.disable, "KEEL_DISABLE names it"), matrix_shapes)


def _subgroup_size(report: Report, traits: frozenset[str]) -> int:
    """Kernels count on the size, and on every lane being there. It is 1 where they cannot."""
    usual, least, most = report.subgroups
    if not {"subgroups", "full_subgroups"} <= report.features:
        return 1
    if "pinned_subgroups" in report.features:
        return least if "narrow_subgroups" in traits else min(max(_BEST_SUBGROUP, least), most)
    return usual if least == most or "steady_subgroups" in traits else 1


def _denormal_modes(report: Report) -> set[str]:
    """Halves should keep their denormals, which are common. It is not worth slowing float32 for."""
    needed = {"all apart": {"denormals16"}, "32 apart": {"denormals16", "denormals64"}}.get(report.denormal_modes)
    return needed if needed and needed <= report.features else set()


def _with_matrices(adapter: Adapter, matrix_shapes: Callable[[str], Shapes]) -> Adapter:
    reason = "the driver has no shape with float32 sums"
    shapes = matrix_shapes("float16") if "matrices" in adapter.features else ()
    if not shapes:
        return adapter.without(("matrices",), reason)
    if "bfloat16_matrices" in adapter.features and shapes[0] not in matrix_shapes("bfloat16"):
        adapter = adapter.without(("bfloat16_matrices",), reason)
    return replace(adapter, matrix_shapes=shapes)
