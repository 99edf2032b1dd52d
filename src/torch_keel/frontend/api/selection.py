"""Counting, describing and choosing devices."""

import numbers
from dataclasses import dataclass

import torch

from torch_keel.frontend import NAME, current_index, names
from torch_keel.runtime import devices

DeviceLike = torch.device | str | int | None


def index_of(device: DeviceLike) -> int:
    """The index that a device argument names. None, a negative index and a bare ``"keel"`` name the current one."""
    if isinstance(device, str):
        device = torch.device(device)
    if isinstance(device, torch.device):
        if device.type not in names.TYPES:
            raise ValueError(f"Expected a keel device, but got: {device}")
        device = device.index
    if device is not None and not isinstance(device, numbers.Integral):
        raise TypeError(f"Expected a torch.device, a string or an index, but got: {device!r}")
    return devices.current() if device is None or device < 0 else int(device)


def existing_index(device: DeviceLike) -> int:
    index = index_of(device)
    if index >= devices.count():
        devices.get(index)  # raises, and says what is missing
    return index


def is_available() -> bool:
    return devices.count() > 0


def device_count() -> int:
    return devices.count()


def init() -> None:
    """Opens the current device, which otherwise happens at its first use."""
    devices.get(devices.current())


def is_initialized() -> bool:
    return bool(devices.opened())


def current_device() -> int:
    return devices.current()


def set_device(device: DeviceLike) -> None:
    """Chooses the device that a bare ``"keel"`` means on this thread."""
    index = index_of(device)
    if index != devices.current():
        devices.set_current(existing_index(index))
        current_index.install()


def exchange_device(device: int) -> int:
    """Makes a device current, and returns the one that was."""
    before = devices.current()
    set_device(device)
    return before


class device:
    """Makes a device current on this thread for the length of a ``with`` block."""

    def __init__(self, device: DeviceLike) -> None:
        self.idx = index_of(device)
        self._before: list[int] = []

    def __enter__(self) -> None:
        self._before.append(exchange_device(self.idx))

    def __exit__(self, *exception: object) -> None:
        set_device(self._before.pop())


class device_of(device):
    """The same for the device of a tensor or storage. It does nothing if that is not on Keel."""

    def __init__(self, obj: torch.Tensor | torch.UntypedStorage) -> None:
        super().__init__(obj.device if obj.device.type == NAME else None)


def synchronize(device: DeviceLike = None) -> None:
    """Waits for all the work that has been queued on a device."""
    devices.get(index_of(device)).synchronize()


@dataclass(frozen=True)
class DeviceProperties:
    """What a device is, under CUDA's names where CUDA has one. Memory is in bytes."""

    name: str
    kind: str
    driver: str
    uuid: str
    total_memory: int
    warp_size: int
    shared_memory_per_block: int
    max_threads_per_block: int
    features: frozenset[str]


def get_device_properties(device: DeviceLike = None) -> DeviceProperties:
    index = existing_index(device)
    adapter = devices.adapters()[index]
    return DeviceProperties(
        name=adapter.name,
        kind=adapter.kind,
        driver=adapter.driver,
        uuid=adapter.uuid,
        total_memory=adapter.memory,
        warp_size=adapter.subgroup_size,
        shared_memory_per_block=adapter.shared_memory,
        max_threads_per_block=adapter.max_invocations,
        features=adapter.features,
    )


def get_device_name(device: DeviceLike = None) -> str:
    return get_device_properties(device).name
