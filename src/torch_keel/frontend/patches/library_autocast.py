"""``register_autocast`` takes only the CPU and CUDA before PyTorch 2.13. And an emulated CUDA must mean Keel."""

from collections.abc import Callable
from typing import Any

import torch
from torch._library import custom_ops
from torch._library.utils import lookup_op
from torch._ops import OpOverload

from torch_keel.frontend import NAME, dispatcher
from torch_keel.frontend.names import resolve_type
from torch_keel.frontend.wrapping import around

_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)  # type: ignore[attr-defined]


def _register(
    original: Callable[..., object],
    op: str | OpOverload | custom_ops.CustomOpDef,
    device_type: str,
    cast_inputs: torch.dtype,
    **options: torch.library.Library | None,
) -> object:
    if resolve_type(device_type) != NAME:
        return original(op, device_type, cast_inputs, **options)
    definition = custom_ops._maybe_get_opdef(op)
    overload = definition._opoverload if definition else op if isinstance(op, OpOverload) else lookup_op(str(op))

    def kernel(*args: Any, **kwargs: Any) -> Any:
        with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST):
            return overload(*custom_ops._cast(args, NAME, cast_inputs), **kwargs)

    if library := definition._lib if definition else options.get("lib"):  # the rule then ends with that library
        library.impl(overload, kernel, "AutocastPrivateUse1")
    else:
        dispatcher.implement({overload.name(): kernel}, "AutocastPrivateUse1", namespace=overload.namespace)
    return kernel


def install() -> None:
    around(torch.library, "register_autocast")(_register)
    around(custom_ops.CustomOpDef, "register_autocast")(_register)
