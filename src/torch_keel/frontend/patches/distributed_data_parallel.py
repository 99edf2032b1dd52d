"""To find unused parameters, ``DistributedDataParallel`` makes pinned tensors from C++ (see `pinned_factories`)."""

from collections.abc import Callable
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from torch_keel.frontend import NAME
from torch_keel.frontend.patches import pinned_factories
from torch_keel.frontend.wrapping import around


def install() -> None:
    @around(DistributedDataParallel, "__init__")
    def _(original: Callable[..., None], model: DistributedDataParallel, *args: Any, **kwargs: Any) -> None:
        original(model, *args, **kwargs)
        if model.device_type == NAME:
            pinned_factories.install()
