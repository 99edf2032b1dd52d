"""For inference with a padding mask, ``nn.TransformerEncoder`` makes a nested tensor, which is slow on Keel.

PyTorch still decides when. Its attempt is caught, and the same result, zeros in the padding too, is computed densely.
"""

from typing import Any, NoReturn

from torch import Tensor, nn

from torch_keel.frontend import dispatcher
from torch_keel.frontend.wrapping import replace


class _NestingError(NotImplementedError):
    """Carries the encoder's input out of the op that would have nested it, to `_call`."""

    def __init__(self, padded: Tensor, present: Tensor) -> None:
        super().__init__("_nested_tensor_from_mask: Keel has no kernel for it. Use torch.nested.as_nested_tensor.")
        self.padded, self.present = padded, present


def _nest(padded: Tensor, present: Tensor, mask_check: bool = True) -> NoReturn:
    raise _NestingError(padded, present)


def _is_left_aligned(padded: Tensor, present: Tensor) -> bool:
    return not (present[:, 1:] & ~present[:, :-1]).any()


def _call(encoder: nn.TransformerEncoder, *args: Any, **kwargs: Any) -> Any:
    try:
        return nn.Module.__call__(encoder, *args, **kwargs)
    except _NestingError as attempt:
        x, padding = attempt.padded, ~attempt.present
    for layer in encoder.layers:
        x = layer(x, src_key_padding_mask=padding)
    x = x.masked_fill(padding[..., None], 0)
    return x if encoder.norm is None else encoder.norm(x)


def install() -> None:
    kernels = {"_nested_tensor_from_mask": _nest, "_nested_tensor_from_mask_left_aligned": _is_left_aligned}
    dispatcher.implement(kernels, "PrivateUse1")  # type: ignore[arg-type]
    replace(nn.TransformerEncoder, "__call__", _call)  # not forward, whose source TorchScript compiles
