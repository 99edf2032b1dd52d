"""``torch.Stream`` and ``torch.Event`` go through the C++ guard, where waiting does nothing and timing raises."""

from typing import Any

import torch

from torch_keel.frontend import NAME, api
from torch_keel.frontend.stand_in import stand_in

_Stream, _Event = torch.Stream, torch.Event


def _stream(*args: Any, **kwargs: Any) -> torch.Stream:
    stream = _Stream(*args, **kwargs)
    if stream.device.type != NAME:
        return stream
    # C++ forgets the index of a device that it is given.
    device = args[0] if len(args) == 1 else kwargs.get("device")
    return api.Stream(stream.device_index if len(args) > 1 or "stream_id" in kwargs else device)


def _event(device: Any = None, **options: bool) -> torch.Event:
    if device is None or torch.device(device).type == NAME:
        return api.Event(**options)
    return _Event(device, **options)


def install() -> None:
    torch.Stream = stand_in(_Stream, _stream)  # type: ignore[misc]
    torch.Event = stand_in(_Event, _event)  # type: ignore[misc]
