"""Each device's random state. None of these calls opens a device."""

from collections.abc import Iterable

import torch

from torch_keel.bridge import generators
from torch_keel.frontend.api.selection import DeviceLike, index_of
from torch_keel.runtime import devices


def _generator(device: DeviceLike = None) -> torch.Generator:
    return generators.default_generator(index_of(device))


def manual_seed(seed: int) -> None:
    _generator().manual_seed(int(seed))


def manual_seed_all(seed: int) -> None:
    generators.seed_all(int(seed))


def seed() -> None:
    _generator().seed()


def seed_all() -> None:
    generators.seed_all(_generator().seed())


def initial_seed() -> int:
    return _generator().initial_seed()


def get_rng_state(device: DeviceLike = None) -> torch.Tensor:
    return _generator(device).get_state()


def set_rng_state(new_state: torch.Tensor, device: DeviceLike = None) -> None:
    _generator(device).set_state(new_state.cpu())  # map_location may have moved the state with the rest of a checkpoint


def get_rng_state_all() -> list[torch.Tensor]:
    return [get_rng_state(index) for index in range(devices.count())]


def set_rng_state_all(new_states: Iterable[torch.Tensor]) -> None:
    for index, state in enumerate(new_states):
        set_rng_state(state, index)
