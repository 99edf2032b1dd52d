"""PyTorch resolves a conjugate or negative view by copying it, and that copy would recurse until the stack overflows.

Keel's ``_copy_from`` honours both bits itself.
"""

import torch

from torch_keel.frontend import dispatcher


def install() -> None:
    dispatcher.implement({"_copy_from": torch.library.fallthrough_kernel}, "Conjugate", "Negative")
