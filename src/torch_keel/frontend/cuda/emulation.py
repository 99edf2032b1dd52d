"""Turns the emulation on."""

import functools

from torch_keel.frontend import names
from torch_keel.frontend.cuda import (
    answers,
    distributed,
    dynamo,
    functions,
    graphs,
    inheritance,
    legacy_types,
    loading,
    mixed_precision,
    placement,
    refusals,
)


@functools.cache
def emulate_cuda() -> None:
    """From now on, ``"cuda"`` means Keel, in this process and in the Python processes that it starts."""
    names.TYPES.add("cuda")
    for part in (answers, distributed, functions, graphs, legacy_types, loading, mixed_precision, placement, refusals):
        part.install()
    dynamo.install()  # last, since it looks up what the others have put in place
    inheritance.pass_to_children()
