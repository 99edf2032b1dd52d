"""The switch."""

import functools
import importlib

from torch_keel.frontend import names
from torch_keel.frontend.cuda import inheritance

# Imported late, since they import torch.keel, which imports this file.
PARTS = ("answers", "distributed", "functions", "legacy_types", "loading", "mixed_precision", "placement", "refusals")


@functools.cache
def emulate_cuda() -> None:
    """From now on, ``"cuda"`` means Keel, in this process and in the Python processes that it starts."""
    names.TYPES.add("cuda")
    for name in PARTS:
        importlib.import_module(f"{__package__}.{name}").install()
    inheritance.pass_to_children()
