"""Ways to run an op that has no kernel of its own: through another of its forms, or through a decomposition.

PyTorch turns many functional and in-place calls into `out=` calls before they get here, so those take the same way.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves, tree_map_only

from torch_keel.bridge import outputs, registry, tangles
from torch_keel.bridge.arguments import by_name, device_of_tensors, tensors_in

Kernel = Callable[..., Any]

_OPTIONS = ("dtype", "layout", "device", "pin_memory")
# With no dtype given, these compute in that of `out`.
_TYPED_BY_OUT = {"sum", "nansum", "prod", "mean", "cumsum", "cumprod"}
# A decomposition may call its own op on simpler arguments. Past this depth it is going in circles, so the CPU runs it.
_MOST_NESTING = 3
_MOVE_ELEMENTS = """
    cat stack index _unsafe_index index_select embedding gather take masked_select where flip roll repeat tril triu
    index_copy index_copy_ index_put index_put_ _index_put_impl_ masked_scatter masked_scatter_ scatter scatter_
""".split()
_thread = threading.local()


def registered(op: OpOverload) -> Kernel | None:
    return registry.OPS.get(op.name().removeprefix("aten::"))


def _outs(op: OpOverload) -> list[str]:
    return [argument.name for argument in op._schema.arguments if argument.is_out]


def _is_factory(op: OpOverload) -> bool:
    return {argument.name for argument in op._schema.arguments}.issuperset(_OPTIONS)


def _signature(op: OpOverload) -> list[str]:
    left_out = (*_outs(op), *(_OPTIONS if _is_factory(op) else ()))
    return [str(argument.type) for argument in op._schema.arguments if argument.name not in left_out]


def _form(op: OpOverload, name: str) -> OpOverload | None:
    """The overload of a name that takes the same inputs as the op, and has no `out`."""
    packet = getattr(getattr(torch.ops, op.namespace), name, None)
    overloads = [getattr(packet, each) for each in packet.overloads()] if packet else []
    alike = [each for each in overloads if each is not op and not _outs(each) and _signature(each) == _signature(op)]
    return next((each for each in alike if torch._C._dispatch_has_kernel(each.name())), None)


def _functional_form(op: OpOverload) -> OpOverload | None:
    name = op._opname
    if _outs(op):
        return _form(op, f"_{name}" if name.startswith("adaptive_avg_pool") else name)
    if name.startswith("__i"):
        return _form(op, f"__{name[3:]}")
    return _form(op, name[:-1]) if name.endswith("_") and torch.Tag.inplace_view not in op.tags else None


def _with_out(op: OpOverload, functional: OpOverload, kernel: Kernel) -> Kernel:
    names, is_factory = _outs(op), _is_factory(functional)
    takes_dtype = op._opname in _TYPED_BY_OUT
    takes_numbers = torch._C._should_allow_numbers_as_tensors(op._opname)

    def run(*args: Any, **kwargs: Any) -> Any:
        inputs = {word: value for word, value in kwargs.items() if word not in names}
        first = kwargs[names[0]]
        if is_factory:
            inputs |= {"dtype": first.dtype, "device": first.device}
        elif takes_dtype and inputs.get("dtype") is None:
            inputs["dtype"] = first.dtype
        if takes_numbers and not tensors_in(args):  # as in torch.add(1, 2, out=x)
            return outputs.deliver(op, args, kwargs, names, functional(*args, **inputs).to(first.device))
        return outputs.deliver(op, args, kwargs, names, kernel(*args, **inputs))

    return tangles.guarded(op, run)


def _in_place(op: OpOverload, kernel: Kernel) -> Kernel:
    def run(*args: Any, **kwargs: Any) -> Any:
        return outputs.deliver(op, args, kwargs, [], kernel(*args, **kwargs))

    return tangles.guarded(op, run)


def _on_a_copy(kernel: Kernel) -> Kernel:
    return lambda first, *args, **kwargs: kernel(first.clone(), *args, **kwargs)


def _decomposed(op: OpOverload, decomposition: Kernel) -> Kernel:
    def run(*args: Any, **kwargs: Any) -> Any:
        device_of_tensors(op.name(), by_name(op, args, kwargs))  # or some of its steps would run on the CPU
        active = _thread.__dict__.setdefault("active", [])
        results = NotImplemented
        if active.count(op) < _MOST_NESTING:
            active.append(op)
            try:
                results = decomposition(*args, **kwargs)
            finally:
                active.pop()
        if results is NotImplemented:
            return registry.fallback(op, args, kwargs, "Keel has no kernel for it")
        return results if op._schema.is_mutable or op.is_view else _fresh(results, args)

    return run


def _fresh(results: Any, args: Any) -> Any:
    """Copies any result that is an input or a broadcast view. A decomposition may return those, but an op may not."""
    taken = {x.untyped_storage().data_ptr() for x in tree_leaves(args) if isinstance(x, Tensor)}

    def own(x: Tensor) -> Tensor:
        address = x.untyped_storage().data_ptr()
        shared = address in taken or 0 in x.stride() or x.is_conj() or x.is_neg()
        taken.add(address)
        return x.clone() if shared else x

    return tree_map_only(Tensor, own, results)


def on_bytes(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Runs an op that only moves float8 elements on their bytes, or gives NotImplemented. Kernels have no such type."""
    values = by_name(op, args, kwargs)
    dtypes = {x.dtype for x in tensors_in(list(values.values())) if x.is_floating_point()}
    computes = values.get("accumulate") or {"reduce", "value"} & set(values)
    if op._opname not in _MOVE_ELEMENTS or computes or [dtype.itemsize for dtype in dtypes] != [1]:
        return NotImplemented
    if any(x.dtype in (torch.uint8, torch.int8) for x in tensors_in(list(values.values()))):  # it would pass for one
        return NotImplemented
    (dtype,) = dtypes
    moved, named = tree_map_only(Tensor, lambda x: x.view(torch.uint8) if x.dtype is dtype else x, (args, dict(kwargs)))
    result = op(*moved, **named)
    if result.dtype is not torch.uint8:
        raise RuntimeError(f"{op._opname}: {dtype} cannot be promoted. Convert the tensors to one dtype")
    if "out" in kwargs and kwargs["out"].shape != result.shape:
        kwargs["out"].resize_(result.shape).copy_(result.view(dtype))
    return kwargs.get("out", args[0] if op._schema.is_mutable else result.view(dtype))


@functools.cache
def route(op: OpOverload) -> Kernel | None:
    """What runs an op that has no kernel under its own name, if anything does."""
    functional = _functional_form(op)
    if functional is None:
        in_place = None if op._schema.is_mutable else _form(op, f"{op._opname}_")
        if in_place is not None and (kernel := registered(in_place)):
            return _on_a_copy(kernel)
    elif kernel := registered(functional) or route(functional):
        return _with_out(op, functional, kernel) if _outs(op) else _in_place(op, kernel)

    from torch._decomp import decomposition_table

    # PyTorch lists its decompositions of products for their overloads with `out_dtype` too, but they do not take it.
    fits = op in decomposition_table and all(argument.name != "out_dtype" for argument in op._schema.arguments)
    return tangles.guarded(op, _decomposed(op, decomposition_table[op])) if fits else None


# PyTorch's own kernels for these win over the catch-all, and do not keep the CPU's rules for what they write.
_addr = torch.ops.aten.addr
registry.register("addr_", _in_place(torch.ops.aten.addr_.default, _addr.default))
registry.register("addr.out", _with_out(_addr.out, _addr.default, _addr.default))
