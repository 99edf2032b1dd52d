"""Between PyTorch's dtypes and the language's elements."""

from __future__ import annotations

import torch

from torch_keel import lang as k

DTYPES: dict[k.Element, torch.dtype] = {element: getattr(torch, name) for name, element in k.ELEMENTS.items()}
_ELEMENTS = {dtype: element for element, dtype in DTYPES.items()}


def element_of(dtype: torch.dtype) -> k.Element:
    if dtype not in _ELEMENTS:
        raise k.UnsupportedError(f"Keel stores {dtype} but does not compute with it")
    return _ELEMENTS[dtype]
