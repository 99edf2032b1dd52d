"""The writer of PyTorch's zip archives reads a storage through its pointer, and a Keel pointer is not an address."""

from collections.abc import Callable
from typing import Any

import torch

from torch_keel.frontend import NAME
from torch_keel.frontend.wrapping import around


def _write_record(original: Callable[..., None], writer: object, name: str, data: Any, size: int) -> None:
    is_ours = torch.is_storage(data) and data.device.type == NAME
    original(writer, name, data.cpu() if is_ours else data, size)


def install() -> None:
    around(torch._C.PyTorchFileWriter, "write_record")(_write_record)
