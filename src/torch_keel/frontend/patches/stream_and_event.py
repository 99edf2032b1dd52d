"""``torch.Stream`` and ``torch.Event`` go through the C++ guard, where waiting does nothing and timing raises."""

from typing import Any

import torch

from torch_keel.frontend import api, names
from torch_keel.frontend.constructors import replace_constructor

_Stream, _Event = torch.Stream, torch.Event


def _stream(*args: Any, **kwargs: Any) -> torch.Stream:
    device = args[0] if args else kwargs.get("device")
    by_id = len(args) > 1 or "stream_id" in kwargs
    if not by_id and (device is None or names.means_keel(device)):
        return api.Stream(device)
    return _Stream(*args, **kwargs)


def _event(device: Any = None, **options: bool) -> torch.Event:
    if device is None or names.means_keel(device):
        return api.Event(**options)
    return _Event(device, **options)


def install() -> None:
    replace_constructor(torch, "Stream", _stream)
    replace_constructor(torch, "Event", _event)
