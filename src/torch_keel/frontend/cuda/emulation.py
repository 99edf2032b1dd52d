"""The switch."""

import functools

from torch_keel.frontend import names
from torch_keel.frontend.cuda import inheritance


@functools.cache
def emulate_cuda() -> None:
    """From now on, ``"cuda"`` means Keel, in this process and in the Python processes that it starts."""
    # These import torch.keel, which imports this file.
    from torch_keel.frontend.cuda import answers, functions, legacy_types, loading, mixed_precision, placement, refusals

    names.TYPES.add("cuda")
    for part in (answers, functions, legacy_types, loading, mixed_precision, placement, refusals):
        part.install()
    inheritance.pass_to_children()
