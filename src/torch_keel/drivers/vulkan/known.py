"""What is known of each driver beyond what it reports, and how that came to be known."""

from __future__ import annotations

import platform
from collections.abc import Callable
from typing import NamedTuple

from torch_keel.drivers.makers import AMD, APPLE, INTEL, NVIDIA
from torch_keel.drivers.vulkan.report import Report
from torch_keel.lang.target import MatrixLayout

_AMD_OWN, _RADV, _NVIDIA_OWN, _ANV, _LLVMPIPE, _MOLTENVK = (1, 2), 3, 4, 6, 13, 14  # drivers

# RDNA 3 and 3.5 with no more registers than RDNA 2 has: Navi 33, then Phoenix, Hawk Point, Strix Point and Krackan.
_SMALL_RDNA3 = (*range(0x7480, 0x74A0), 0x15BF, 0x15C8, 0x1900, 0x1901, 0x150E, 0x1114)
_TURING_WITHOUT_TENSOR_CORES = (*range(0x1F80, 0x2000), *range(0x2180, 0x2200))  # TU117 and TU116
_PANTHER_LAKE = range(0xB080, 0xB100)
_MATRICES = ("matrices",)

# For drivers that read their settings as they are loaded, unless the user has set them.
# Up to 1.3.0, MoltenVK assumes away NaN and infinity whatever a kernel asks for, unless this is 2 (MVKEnvironment.h).
ENVIRONMENT = {"darwin": {"MVK_CONFIG_FAST_MATH_ENABLED": "2"}}


class Fact(NamedTuple):
    """Something that is true of some devices, and what Keel does about it."""

    holds_for: Callable[[Report], bool]
    what: str  # `keel doctor` gives it as the reason why a feature is not used
    source: str
    withholds: tuple[str, ...] = ()
    traits: tuple[str, ...] = ()  # see `drivers.adapter.Adapter`, and `description` and `heaps` for Vulkan's own
    matrix_layout: MatrixLayout | None = None  # which Vulkan leaves unsaid


def _macos() -> int:
    return int(platform.mac_ver()[0].partition(".")[0] or 0)


def _has_amd_matrices(report: Report) -> bool:
    return report.simd_registers > 1024 or report.device in _SMALL_RDNA3


FACTS = (
    # AMD
    Fact(
        lambda it: it.driver in _AMD_OWN and not _has_amd_matrices(it),
        "the driver emulates matrices before RDNA 3",
        "its report of an RX 5700 in Vulkan-Profiles; llama.cpp's ggml_vk_khr_cooperative_matrix_support",
        withholds=_MATRICES,
    ),
    Fact(
        lambda it: it.driver == _RADV,
        "an integrated GPU's local heap is two thirds of its carve-out and its system memory together",
        "Mesa's radv_physical_device_init_mem_types",
        traits=("blended_heaps",),
    ),
    # Apple
    Fact(
        lambda it: it.driver == _MOLTENVK,
        "kernels become Metal through SPIRV-Cross, which moves loads, and before 1.4.2 miswrites atomics",
        "SPIRV-Cross issues 2641 and 2651; MoltenVK issue 2779; pytest --limits apple",
        traits=("translated",),
    ),
    Fact(
        lambda it: it.driver == _MOLTENVK and it.vendor == APPLE,
        "subgroups have their usual size, though it cannot be pinned. On other Macs the sizes were wrong before 1.4.2",
        "the Vulkan specification on SubgroupSize; MoltenVK 1.4.2's release notes",
        traits=("steady_subgroups",),
    ),
    Fact(
        lambda it: it.driver == _MOLTENVK and it.vendor == APPLE and (it.release < (1, 3) or _macos() < 15),
        "before MoltenVK 1.3 and macOS 15, both timestamps come after the launch that they enclose",
        "MoltenVK's encodeTimestampStageCounterSamples and MVKCmdPipelineBarrier::encode",
        withholds=("timestamps",),
    ),
    # Intel
    Fact(
        lambda it: it.vendor == INTEL,
        "the lanes of a subgroup share 128 registers, so only the smallest subgroup leaves each lane enough",
        "Mesa's compiler, in python -m tools.spills",
        traits=("narrow_subgroups",),
    ),
    Fact(
        lambda it: it.vendor == INTEL and it.subgroups.least < 16,
        "before Xe2, matrices are emulated, or on Arc A-series cards slower than plain arithmetic",
        "Mesa's release notes for 24.0.0 and 25.2.0; llama.cpp's ggml_vk_khr_cooperative_matrix_support",
        withholds=_MATRICES,
    ),
    Fact(
        lambda it: it.driver == _ANV and it.device in _PANTHER_LAKE and it.release < (26, 1, 6),
        "on Xe3 before Mesa 26.1.6, matrices load the wrong tile, and timestamps do not enclose a launch",
        "Mesa's release notes for 26.1.6",
        withholds=("matrices", "timestamps"),
    ),
    # NVIDIA
    Fact(
        lambda it: it.vendor == NVIDIA and it.device in _TURING_WITHOUT_TENSOR_CORES,
        "the GTX 16 series and its kin have no tensor cores",
        "NVIDIA's specifications",
        withholds=_MATRICES,
    ),
    Fact(
        lambda it: it.driver == _NVIDIA_OWN,
        "the driver is not asked to keep denormal halves, since its conversions do",
        "the check of halves, which runs before a device's first use",
        withholds=("denormals16",),
    ),
    Fact(
        lambda it: it.driver == _NVIDIA_OWN,
        "four lanes lie along each row of a matrix, with two neighbouring elements each",
        "the check of matrix elements, on an H200 with driver 580",
        matrix_layout=MatrixLayout(across=4, run=2),
    ),
    # Others
    Fact(
        lambda it: it.driver == _LLVMPIPE,
        "it miscompiles masked loads, widened integers and 64-bit masks, and emulates matrices",
        "the tests, on Mesa 22.3 and 26.2",
        traits=("mesa_bugs", "slow_matrices"),
    ),
    Fact(
        lambda it: it.driver == _LLVMPIPE and it.subgroups.least == 8,
        "each lane holds a column of a matrix",
        "the check of matrix elements, on Mesa 26.2",
        matrix_layout=MatrixLayout(across=8, run=1),
    ),
    Fact(
        lambda it: it.driver == _LLVMPIPE and it.subgroups.least > 8,
        "with subgroups of 16, it crashes while it compiles matrices",
        "the check of matrices, on Mesa 26.2 with LP_NATIVE_VECTOR_WIDTH=512",
        withholds=_MATRICES,
    ),
    Fact(
        lambda it: it.vendor not in (AMD, INTEL, NVIDIA) and it.driver != _LLVMPIPE,
        "this maker's matrices are not known to be hardware",
        "no report",
        withholds=_MATRICES,
    ),
)


def facts_of(report: Report) -> list[Fact]:
    return [fact for fact in FACTS if fact.holds_for(report)]


def traits_of(report: Report) -> frozenset[str]:
    return frozenset(trait for fact in facts_of(report) for trait in fact.traits)
