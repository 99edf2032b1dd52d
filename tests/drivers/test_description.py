"""What Keel makes of real devices. The figures are from the reports in Khronos's Vulkan-Profiles.

Those have no heaps, matrix shapes or model numbers, so where a test needs one it is the maker's published figure.
"""

from dataclasses import replace

import pytest

from torch_keel.drivers.limits import limits_of
from torch_keel.drivers.vulkan import known
from torch_keel.drivers.vulkan.description import describe
from torch_keel.drivers.vulkan.report import Report, SubgroupSizes
from torch_keel.lang.kernel import trace_kernel
from torch_keel.lang.spirv import to_spirv
from torch_keel.lang.target import Lowering
from torch_keel.settings import settings

GiB = 2**30
COMMON = {"buffer device addresses", "int64", "storage8", "storage16", "subgroups", "full_subgroups"}
DENORMALS = "denormals16 denormals32 denormals64"


def report(vendor, driver, info, subgroups, most, features, allocation, buffer, modes="all apart", **more):
    return Report(
        "A GPU",
        "discrete",
        (1, 3, 0),
        vendor,
        driver=driver,
        driver_info=info,
        features=frozenset(COMMON ^ set(features.replace("pinned", "pinned_subgroups").split())),
        denormal_modes=modes,
        stamp_bits=64,
        subgroups=SubgroupSizes(*subgroups),
        max_subgroups=most,
        max_invocations=1024,
        max_allocation=allocation,
        max_buffer=buffer,
        **more,
    )


def amd(driver, info, features, registers, modes="32 apart", subgroups=(64, 32, 64)):
    size = 2 * GiB if driver == 1 else 4 * GiB - 4
    return report(0x1002, driver, info, subgroups, 2**32 - 1, features, size, size, modes, simd_registers=registers)


def intel(driver, info, least, most, features, allocation, buffer=4 * GiB):
    return report(
        0x8086, driver, info, (32, least, 32), most, f"pinned float16 {DENORMALS} {features}", allocation, buffer
    )


def mac(vendor, info, subgroups, features, allocation):
    return report(vendor, 14, info, subgroups, 256, f"float16 {features}", allocation, None, "all alike")


def nvidia(info, features, allocation, buffer):
    return report(
        0x10DE, 4, info, (32, 32, 32), 32, f"pinned float16 float64 denormals16 {features}", allocation, buffer
    )


RDNA = f"pinned float16 float64 {DENORMALS}"
REPORTS = {
    "RX 5700, Windows": amd(1, "25.9.1 (AMD proprietary shader compiler)", f"{RDNA} matrices", 1024),
    "RX 6800 XT, Windows": amd(1, "23.9.2 (AMD proprietary shader compiler)", RDNA, 1024),
    "RX 7800 XT, Windows": amd(1, "24.1.1 (LLPC)", f"{RDNA} matrices", 1536),
    "RX 9070 XT, Windows": amd(1, "26.6.1 (LLPC)", f"{RDNA} matrices", 1536),
    "RX 7800 XT, Linux": amd(3, "Mesa 24.1.0-devel (git-f933536517)", f"{RDNA} matrices", 768),
    "RX 570, Linux": amd(3, "Mesa 26.0.6", "float64 denormals32 denormals64", 256, "all apart", (64, 64, 64)),
    "Arc A380, Windows, old": intel(5, "Intel driver", 8, 64, "int64", 34284240896),
    "Arc A380, Windows": intel(5, "101.8826", 8, 64, "matrices", 4294901760),
    "Arc A380, Mesa 23": intel(6, "Mesa 23.1.0-devel", 8, 128, "", 2 * GiB, GiB),
    "Arc A770, Linux": intel(6, "Mesa 26.1.2-arch1.1", 8, 128, "matrices", 37801967616),
    "Arc 140T, Windows": intel(5, "101.8826", 8, 64, "matrices", 4294901760),
    "Arc B580, Windows": intel(5, "101.8824", 16, 64, "matrices float64", 4294901760),
    "Iris Xe, Linux": intel(6, "Mesa 26.1.3", 8, 64, "", 12409119744),
    "HD 620, Linux": intel(6, "Mesa 26.1.2-1", 8, 56, "float64", 6173607936),
    "M1, MoltenVK 1.2": mac(0x106B, "1.2.7", (32, 4, 32), DENORMALS, 8 * GiB),
    "M1, MoltenVK 1.4": mac(0x106B, "1.4.1", (32, 4, 32), "", 4 * GiB),
    "UHD 630, macOS": mac(0x8086, "1.2.1", (32, 8, 32), DENORMALS, 2 * GiB),
    "Vega 48, macOS": mac(0x1002, "1.2.1", (64, 64, 64), DENORMALS, 3758096384),
    "GTX 1650, Windows": nvidia("610.62", "", 2**63 - 1, 2**40),
    "RTX 4070, Windows": nvidia("551.61", "matrices", 4292870144, 1099511562240),
}
# The subgroup's size, the invocations in a planned workgroup, the largest allocation, and some of the features.
TOLD_APART = {"matrices", "int64", "timestamps", "denormals16", "denormals64"}
EXPECTED = {
    "RX 5700, Windows": (32, 1024, 2 * GiB, "int64 timestamps denormals16 denormals64"),
    "RX 6800 XT, Windows": (32, 1024, 2 * GiB, "int64 timestamps denormals16 denormals64"),
    "RX 7800 XT, Windows": (32, 1024, 2 * GiB, "int64 timestamps denormals16 denormals64 matrices"),
    "RX 9070 XT, Windows": (32, 1024, 2 * GiB, "int64 timestamps denormals16 denormals64 matrices"),
    "RX 7800 XT, Linux": (32, 1024, 4 * GiB - 4, "int64 timestamps denormals16 denormals64 matrices"),
    "RX 570, Linux": (64, 1024, 4 * GiB - 4, "int64 timestamps"),
    "Arc A380, Windows, old": (8, 512, 4 * GiB, "timestamps denormals16"),
    "Arc A380, Windows": (8, 512, 4294901760, "int64 timestamps denormals16"),
    "Arc A380, Mesa 23": (8, 1024, GiB, "int64 timestamps denormals16"),
    "Arc A770, Linux": (8, 1024, 4 * GiB, "int64 timestamps denormals16"),
    "Arc 140T, Windows": (8, 512, 4294901760, "int64 timestamps denormals16"),
    "Arc B580, Windows": (16, 1024, 4294901760, "int64 timestamps denormals16 matrices"),
    "Iris Xe, Linux": (8, 512, 4 * GiB, "int64 timestamps denormals16"),
    "HD 620, Linux": (8, 448, 4 * GiB, "int64 timestamps denormals16"),
    "M1, MoltenVK 1.2": (32, 1024, 8 * GiB, "int64"),
    "M1, MoltenVK 1.4": (32, 1024, 4 * GiB, "int64 timestamps"),
    "UHD 630, macOS": (1, 1024, 2 * GiB, "int64 timestamps"),
    "Vega 48, macOS": (64, 1024, 3758096384, "int64 timestamps"),
    "GTX 1650, Windows": (32, 1024, 2**40, "int64 timestamps"),
    "RTX 4070, Windows": (32, 1024, 4292870144, "int64 timestamps matrices"),
}


@pytest.fixture(autouse=True)
def on_macos_15(monkeypatch):
    monkeypatch.setattr(known.platform, "mac_ver", lambda: ("15.1",))
    monkeypatch.setattr(settings, "disable", ())


def described(name, **changes):
    """The adapter, and whether the driver was asked for its shapes."""
    asked = []
    return describe(0, replace(REPORTS[name], **changes), lambda _: asked.append(1) or ((16, 16, 16),)), bool(asked)


@pytest.mark.parametrize("name", REPORTS)
def test_real_devices_get_what_suits_them(name):
    (adapter, was_asked), (*numbers, features) = described(name), EXPECTED[name]
    target = limits_of(adapter).target
    assert not adapter.missing and adapter.features & TOLD_APART == set(features.split())
    assert [target.subgroup_size, target.max_invocations, adapter.max_allocation] == numbers
    assert was_asked == bool(adapter.matrix_shapes) == ("matrices" in features)
    assert target.translated == ("M1" in name or "macOS" in name)


def test_facts_that_depend_on_the_model_or_the_system(monkeypatch):
    def has(feature, name, **changes):
        return feature in described(name, **changes)[0].features

    assert has("matrices", "RX 5700, Windows", device=0x15BF), "a Radeon 780M is RDNA 3 with few registers"
    assert not has("matrices", "RTX 4070, Windows", device=0x2184), "a GTX 1660"
    assert not has("matrices", "RTX 4070, Windows", vendor=0x5143, driver=8), "a maker of whom nothing is known"
    for release, is_mended in (("26.1.5", False), ("26.1.6", True)):
        panther_lake = {"driver": 6, "device": 0xB080, "driver_info": f"Mesa {release}"}
        assert has("matrices", "Arc B580, Windows", **panther_lake) == is_mended
    monkeypatch.setattr(known.platform, "mac_ver", lambda: ("14.3",))
    assert not has("timestamps", "M1, MoltenVK 1.4")


def test_a_withheld_feature_has_a_reason():
    assert "RDNA 3" in dict(described("RX 5700, Windows")[0].withheld)["matrices"]


def test_what_a_device_lacks_is_named():
    assert described("M1, MoltenVK 1.2", api_version=(1, 1, 0))[0].missing == ("Vulkan 1.2",)
    lacking = described("M1, MoltenVK 1.2", features=frozenset(), stamp_bits=None)[0]
    assert lacking.missing == ("buffer device addresses", "a compute queue")


def test_disabling_a_feature_disables_those_that_need_it_before_any_query():
    settings.set("disable", "Subgroups, float64")
    adapter, was_asked = described("RTX 4070, Windows")
    assert not was_asked and adapter.subgroup_size == 1
    assert not adapter.features & {"subgroups", "matrices", "float64"}
    assert "KEEL_DISABLE" in dict(adapter.withheld)["matrices"]
    with pytest.raises(ValueError, match="Valid values: matrices, "):
        settings.set("disable", "tensor_cores")


def test_kernels_ask_for_denormal_halves_where_that_is_a_feature():
    def modes(name):
        target = limits_of(described(name)[0]).target
        code = to_spirv(trace_kernel(lambda: None, (tuple,), {}, 32, target, Lowering()).function, target)
        return [bits for bits in (16, 32, 64) if (4459 | bits << 32).to_bytes(8, "little") in code]

    assert [modes(name) for name in ("Iris Xe, Linux", "RX 7800 XT, Linux", "RX 570, Linux")] == [[16], [16, 64], []]
