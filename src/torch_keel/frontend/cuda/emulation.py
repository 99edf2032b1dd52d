"""The switch."""

import functools

from torch_keel.frontend import names
from torch_keel.frontend.cuda import inheritance


@functools.cache
def emulate_cuda() -> None:
    """From now on, ``"cuda"`` means Keel, in this process and in the Python processes that it starts."""
    from torch_keel.frontend.cuda import functions, mixed_precision, placement, refusals  # they import torch.keel

    names.TYPES.add("cuda")
    for part in (functions, mixed_precision, placement, refusals):
        part.install()
    inheritance.pass_to_children()
