"""torchvision's JPEG functions use nvJPEG for ``"cuda"``, and ignore or refuse any other GPU.

For Keel they use the CPU's codec, and the result is moved to the device.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from torch_keel.bridge.arguments import tensors_in
from torch_keel.frontend import NAME, names
from torch_keel.frontend.import_hook import when_imported
from torch_keel.frontend.wrapping import around, loaded_modules

Images = torch.Tensor | list[torch.Tensor]


def _moved(images: Images, device: torch.device | str) -> Images:
    return [image.to(device) for image in images] if isinstance(images, list) else images.to(device)


def _decode(original: Callable[..., Images], *args: Any, **kwargs: Any) -> Images:
    options = dict(zip(("input", "mode", "device", "apply_exif_orientation"), args)) | kwargs
    if not names.means_keel(options.get("device")):
        return original(*args, **kwargs)
    return _moved(original(**options | {"device": "cpu"}), options["device"])


def _encode(original: Callable[..., Images], input: Images, *args: Any, **kwargs: Any) -> Images:
    device = next((image.device for image in tensors_in(input)), None)
    if device is None or device.type != NAME:
        return original(input, *args, **kwargs)
    return _moved(original(_moved(input, "cpu"), *args, **kwargs), device)


def _patch(module: ModuleType) -> None:
    for name, wrapper in (("decode_jpeg", _decode), ("encode_jpeg", _encode)):
        if hasattr(module, name):  # torchvision has deprecated both
            around(module, name, also_in=loaded_modules())(wrapper)


def install() -> None:
    when_imported("torchvision.io.image", _patch)
