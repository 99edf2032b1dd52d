"""One call of an op on one device, and all that can be seen of it afterwards."""

import math
from typing import NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tools.aten.fillings import blanks_in, kind_of, map_blanks

_SPARE = 2  # elements past a tensor's end, which show a write that goes too far


class Outcome(NamedTuple):
    """What a call raised, or else its results, its gradients and the memory of its arguments, all on the CPU."""

    error: type | None = None
    message: str = ""
    values: list | None = None  # None where they are random


def find(name):
    space, _, rest = name.partition("::")
    packet, _, overload = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, space), packet), overload or "default")


def _extent(blank):
    steps = zip(blank.shape, blank.strides or ())
    return blank.offset + (1 + sum((n - 1) * step for n, step in steps) if blank.strides else math.prod(blank.shape))


def arguments(op, filling, device):
    """The op's arguments by name, and the memory that lies under their tensors."""
    memories, made = {}, {}

    def tensor(blank):
        if blank.memory and blank in made:
            return made[blank]
        key = blank.memory or len(memories)
        if key not in memories:
            sharing = [x for x in blanks_in(filling) if x.memory == key] or [blank]
            values = blank.values(max(map(_extent, sharing)) + _SPARE * bool(math.prod(blank.shape)))
            memories[key] = values if blank.on_cpu else values.to(device)
        strides = blank.strides or [math.prod(blank.shape[i + 1 :]) for i in range(len(blank.shape))]
        view = memories[key].as_strided(blank.shape, strides, blank.offset).detach()
        return made.setdefault(blank, view) if blank.memory else view.requires_grad_(blank.requires_grad)

    given = map_blanks(tensor, {name: value for name, value in filling.items() if value is not ...})
    for argument in op._schema.arguments:
        if given.get(argument.name) is not None and kind_of(argument) == "Storage":
            given[argument.name] = given[argument.name].untyped_storage()
        elif given.get(argument.name) is not None and kind_of(argument) == "Device":
            given[argument.name] = torch.device(device)
    return given, list(memories.values())


def _read(x):
    is_plain = not (x.is_nested or x.is_quantized or x.is_meta) and x.layout == torch.strided
    host = x.detach().cpu() if is_plain or x.device.type == "keel" else None
    return host.resolve_conj().resolve_neg().clone() if is_plain else None


def _gradients(results, leaves):
    roots = [x for x in tree_leaves(results) if isinstance(x, torch.Tensor) and x.requires_grad]
    return torch.autograd.grad(roots, leaves, [x.detach() for x in roots], allow_unused=True) if roots else []


def attempt(op, filling, device):
    given, memories = arguments(op, filling, device)
    leaves = [x for x in tree_leaves(given) if isinstance(x, torch.Tensor) and x.requires_grad]
    for argument in op._schema.arguments:
        if leaves and argument.is_write and argument.name in given:  # a leaf may not be written
            given[argument.name] = tree_map_only(torch.Tensor, torch.clone, given[argument.name])
    state = torch.get_rng_state()
    try:
        results = op(**given)
        tree_map_only(torch.Tensor, _read, results)
        seen = [results, _gradients(results, leaves) if leaves else [], [x for x in memories if x.numel()]]
        values = [_read(x) if isinstance(x, torch.Tensor) else x for x in tree_leaves(seen)]
    except Exception as error:
        return Outcome(type(error), str(error).strip().partition("\n")[0])
    values = [x if isinstance(x, torch.Tensor | int | float | complex) else None for x in values]
    return Outcome(values=values if torch.equal(state, torch.get_rng_state()) else None)
