"""Which GPUs are visible, in what order, and which one each thread is using."""

from __future__ import annotations

import atexit
import functools
import importlib.util
import multiprocessing
import os
import sys
import threading
from collections.abc import Callable
from dataclasses import replace

from torch_keel.drivers.adapter import KINDS, Adapter
from torch_keel.drivers.errors import DriverError
from torch_keel.drivers.interface import Backend
from torch_keel.drivers.limits import Limits, limits_of
from torch_keel.drivers.vulkan.backend import VULKAN
from torch_keel.runtime import shelter
from torch_keel.runtime.device import Device
from torch_keel.runtime.errors import DeviceUnavailableError
from torch_keel.runtime.trust.verdicts import Verdicts
from torch_keel.settings import settings
from torch_keel.warn import warn

APIS = ("Vulkan", "WebGPU")
_EXTRA = "pip install '.[webgpu]' in Keel's checkout, or pip install 'wgpu==0.33.*'"
_REMEDIES = {
    "win32": f"Install your GPU maker's current driver, which includes Vulkan. To use Direct3D 12 instead: {_EXTRA}",
    "darwin": f"Install MoltenVK: brew install molten-vk vulkan-loader. To use Metal instead: {_EXTRA}",
}
_LINUX_REMEDY = (
    "Install your GPU's Vulkan driver. On Debian or Ubuntu, `sudo apt install libvulkan1 mesa-vulkan-drivers` "
    "covers AMD, Intel and a software driver; NVIDIA's own driver includes Vulkan."
)
_ONCE_REQUIRED = {"int64", "storage8", "storage16"}
_FIRST_OF_WEBGPU = 1000  # among positions, so that no two devices have the same
_FORKED = (
    "Keel cannot be used in a forked process once its parent has used it. Keep DataLoader workers on the CPU and "
    "move each batch in the main process, or start processes with the 'spawn' method."
)


class _Current(threading.local):
    """The device that a bare "keel" means on each thread."""

    index = 0


_current = _Current()
_opened: dict[int, Device] = {}
_opening = threading.RLock()
_failures: dict[int, dict[str, str]] = {}  # of the checks, by an open device's position in the loader's list
_forked = False


def _as_found(adapter: Adapter) -> tuple[Adapter, Limits]:
    if "slow_matrices" in adapter.traits:
        adapter = adapter.without(["matrices"], "they are emulated, and slower than plain arithmetic")
    return adapter, limits_of(adapter)


configure: Callable[[Adapter], tuple[Adapter, Limits]] = _as_found  # tests run every op under other limits
backend = VULKAN  # and through other translators


def backend_of(api: str) -> Backend:
    if api == "Vulkan":
        return backend
    from torch_keel.drivers.webgpu.backend import WEBGPU  # late, so that those who do not use it pay nothing

    return WEBGPU


def has_webgpu() -> bool:
    return importlib.util.find_spec("wgpu") is not None


@functools.cache
def listed_by(api: str) -> tuple[list[Adapter], str]:
    """Its devices, usable or not; and what to say if there are none."""
    if api == "WebGPU" and not has_webgpu():
        return [], "WebGPU needs the wgpu package"
    try:
        start, adapters = _FIRST_OF_WEBGPU * (api == "WebGPU"), backend_of(api).survey()
    except DriverError as error:
        return [], str(error)
    return [replace(each, position=start + each.position) for each in adapters], f"{api} lists no device"


def _is_served(adapter: Adapter, usable: list[Adapter]) -> bool:
    """Whether one of WebGPU's devices adds nothing to Vulkan's. The two have no name for a card in common."""
    return any(
        adapter.kind == "software"
        or each.name == adapter.name
        or (each.vendor, each.model) == (adapter.vendor, adapter.model)
        for each in usable
    )


@functools.cache
def _found() -> tuple[list[Adapter], str]:
    if settings.driver != "auto":
        return listed_by(next(api for api in APIS if api.lower() == settings.driver))
    adapters, why = listed_by("Vulkan")
    usable = [each for each in adapters if not each.missing]
    if sys.platform == "linux" and usable == adapters:
        return adapters, why  # here WebGPU runs on Vulkan, so it sees no other GPU
    return [*adapters, *(each for each in listed_by("WebGPU")[0] if not _is_served(each, usable))], why


def survey() -> list[Adapter]:
    """The devices to choose from, usable or not: Vulkan's, and then WebGPU's that Vulkan cannot serve."""
    return list(_found()[0])


def _rank(adapter: Adapter) -> tuple[bool, bool, int]:
    """A GPU that earlier releases refused comes after the others, so that an index means the GPU that it always did."""
    return adapter.kind == "software", not _ONCE_REQUIRED <= adapter.offered, KINDS.index(adapter.kind)


def _usable() -> list[Adapter]:
    """Best first. A card that two drivers list counts once; software devices are never merged."""
    unique: dict[object, Adapter] = {}
    for adapter in sorted(survey(), key=lambda each: (_rank(each), -len(each.offered))):
        if not adapter.missing:
            distinct = adapter.kind == "software" or not adapter.uuid.strip("0")
            unique.setdefault(adapter.position if distinct else adapter.uuid, adapter)
    return sorted(unique.values(), key=lambda each: (_rank(each), each.position))


@functools.lru_cache(maxsize=4)
def _visible(wanted: tuple[str, ...] | None) -> list[Adapter]:
    usable = _usable()
    if wanted is None:
        return [adapter for adapter in usable if adapter.kind != "software"] or usable
    chosen: list[Adapter] = []
    for word in wanted:
        if word.lstrip("-").isdigit():
            matches = usable[int(word) : int(word) + 1] if int(word) >= 0 else []
        else:
            matches = [each for each in usable if word.lower() in each.name.lower() or word.lower() == each.kind]
        chosen += [adapter for adapter in matches if adapter not in chosen]
    return chosen


def adapters() -> list[Adapter]:
    """Those that are open have lost the features that failed their checks."""
    visible = list(_visible(settings.visible_devices))
    for i, adapter in enumerate(visible):
        for feature, problem in _failures.get(adapter.position, {}).items():
            visible[i] = visible[i].without([feature], f"its check failed: {problem}")
    return visible


def peers() -> list[int]:
    """The devices of the first one's kind. Sharing work with a lesser kind would let that set the pace."""
    visible = adapters()
    is_chosen = settings.visible_devices is not None
    return [i for i, adapter in enumerate(visible) if is_chosen or adapter.kind == visible[0].kind]


def count() -> int:
    return len(_visible(settings.visible_devices))


def _lacks() -> str:
    return "; ".join(f"{each.name} lacks {', '.join(each.missing)}" for each in survey() if each.missing)


def why_none() -> str:
    """What is missing, and how to get it."""
    if usable := _usable():
        valid = ", ".join(f"{i} ({adapter.name})" for i, adapter in enumerate(usable))
        asked = ",".join(settings.visible_devices or ())
        return f"KEEL_VISIBLE_DEVICES is {asked!r}, which matches no device. Valid values, by index or name: {valid}."
    remedy = _REMEDIES.get(sys.platform, _LINUX_REMEDY)
    if settings.driver == "webgpu":
        remedy = "Update the GPU's driver, or unset KEEL_DRIVER." if has_webgpu() else f"To install it: {_EXTRA}"
    return f"Keel found no usable GPU: {_lacks() or _found()[1]}. {remedy}"


def _check(index: int) -> None:
    if not count():
        raise DeviceUnavailableError(why_none())
    if not 0 <= index < count():
        raise DeviceUnavailableError(f"invalid device ordinal: keel:{index}. There are {count()}, from keel:0.")


def get(index: int) -> Device:
    return _opened.get(index) or _open(index)


def _open(index: int) -> Device:
    if _forked:
        raise RuntimeError(_FORKED)
    _check(index)
    for message in shelter.call(_opening, _open_once, index):
        warn(message)
    return _opened[index]


def _open_once(index: int) -> list[str]:
    """Gives the warnings, since one can run the program's own code."""
    if index in _opened:
        return []
    found, notes = adapters()[index], _notes_on(index)
    failures = _failures[found.position] = Verdicts(*configure(found), backend_of(found.api)).failures()
    _opened[index] = Device(index, *configure(adapters()[index]), backend_of(found.api))
    return notes + [
        f"keel:{index} ({found.name}) failed Keel's check of {feature}: {problem}. Keel does without, which may be "
        f"slower. `keel doctor` checks again, as after a new driver, and KEEL_DISABLE={feature} ends this warning."
        for feature, problem in failures.items()
    ]


def _notes_on(index: int) -> list[str]:
    """What to say of the choice of a device that is about to be opened."""
    visible = adapters()
    adapter, best = visible[index], visible[0]
    if adapter.kind == "software" and not _opened:
        reason = f" {_lacks()}." if _lacks() and settings.visible_devices is None else ""
        return [f"Keel is using a software driver, {adapter.name}: it runs on the CPU, slowly.{reason}"]
    before = {each in peers() for each in _opened}
    if "LOCAL_RANK" in os.environ or multiprocessing.parent_process():
        before.add(True)  # another worker has the first device
    if before == {index not in peers()}:
        lesser = next(visible[i] for i in (index, *_opened) if i not in peers())
        return [
            f"Keel is sharing work between {best.name} ({best.kind}) and {lesser.name} ({lesser.kind}), so the slower "
            f"may set the pace. Set KEEL_VISIBLE_DEVICES={best.kind} to use one kind, or name both to end this warning."
        ]
    return []


def opened() -> list[Device]:
    return [] if _forked else list(_opened.values())


def current() -> int:
    return _current.index


def set_current(index: int) -> None:
    _check(index)
    _current.index = index


def in_bad_fork() -> bool:
    return _forked


def _after_fork() -> None:
    global _forked, _opening
    _forked, _opening = bool(_opened), threading.RLock()
    for device in _opened.values():
        device.gate.shut(_FORKED)  # the driver's threads do not exist here


@atexit.register
def _finish() -> None:
    for device in opened():
        device.finish()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
