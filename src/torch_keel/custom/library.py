"""The two ops through which tracers, modes and subclasses see users' kernels. An ordinary call does not take them.

An op's first argument is a key, which stands for the kernel and says how to put its arguments back in order.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from torch_keel.bridge import tensors
from torch_keel.runtime.storage.leases import number_of

_library = torch.library.Library("keel", "DEF")
_library.define("launch(str key, Tensor(a!)[] written, Tensor[] read, Scalar[] numbers, SymInt[] grid) -> ()")
_library.define("elementwise(str key, Tensor[] tensors, Scalar[] numbers) -> Tensor[]")

# The Python numbers that a kernel takes, and what stands for each while PyTorch traces.
NUMBERS: dict[type, type] = {kind: kind for kind in (int, float, bool, complex)}
NUMBERS |= {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}

_numbers = itertools.count()
_objects: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
_calls: dict[str, tuple[Any, str]] = {}  # kept for good, since a graph may be run at any time


def remember(kernel: Any) -> str:
    """A name for the object, which a graph can hold."""
    _objects[key := f"{kernel.__name__}#{next(_numbers)}"] = kernel
    return key


def recall(key: str) -> Any:
    return _objects[key]


def is_watched() -> bool:
    return tensors.are_watched() or forward_ad._current_level >= 0 or torch._C._is_tracing()


def is_lazy(x: Tensor) -> bool:
    """Whether its memory does not hold its values as they are."""
    return x.is_conj() or x.is_neg() or x._is_zerotensor()


def ordinary_storages(args: Sequence[Any], places: Sequence[int]) -> int:
    """How many storages the plain tensors at these places have, or 0 unless the call may go straight to its plan."""
    has_gradients, numbers = torch.is_grad_enabled(), set()
    try:
        for place in places:
            x = args[place]
            if (has_gradients and x.requires_grad) or x.is_conj() or x.is_neg():
                return 0
            numbers.add(number_of(x.data_ptr()))
    except RuntimeError:  # a sparse tensor has no pointer
        return 0
    return 0 if 0 in numbers or is_watched() else len(numbers)  # zeros that have no memory have a null one


def device_index(name: str, given: Sequence[Tensor]) -> int:
    if not all(x.layout is torch.strided and not (x.is_nested or x.is_quantized) for x in given):
        raise TypeError(f"{name}: a kernel cannot take a sparse, nested or quantized tensor. Pass its dense parts")
    found = {x.device: None for x in given}
    if len(found) != 1 or not tensors.is_ours(given[0]):
        places = " and ".join(map(str, found)) or "no device"
        raise RuntimeError(
            f'{name}: its tensors must be on one Keel device, not on {places}. Move them with .to("keel")'
        )
    return given[0].device.index


def refuse_gradients(name: str, args: Sequence[Any], remedy: str) -> None:
    for place, x in enumerate(args):
        if not isinstance(x, Tensor):
            continue
        if x.requires_grad and torch.is_grad_enabled():
            raise RuntimeError(
                f"{name}: argument {place} needs a gradient, which the kernel would not give it. {remedy}. "
                "If you want no gradient, use torch.no_grad() or .detach()"
            )
        if forward_ad._current_level >= 0 and forward_ad.unpack_dual(x).tangent is not None:
            raise NotImplementedError(f"{name}: a kernel has no forward-mode derivative")


@functools.cache
def _key(callee: Any, roles: str) -> str:
    _calls[key := f"{callee._name}#{next(_numbers)}"] = callee, roles
    return key


def _sorted(callee: Any, args: Sequence[Any], written: Sequence[int] = ()) -> tuple[str, dict[str, list[Any]]]:
    """The call's key, and its arguments by role: written, read, a number, or None."""
    roles = "".join(
        "w" if place in written else "r" if isinstance(x, Tensor) else "-" if x is None else "n"
        for place, x in enumerate(args)
    )
    return _key(callee, roles), {role: [x for x, its in zip(args, roles) if its == role] for role in "wrn"}


def _in_order(key: str, **by_role: Sequence[Any]) -> tuple[Any, list[Any]]:
    callee, roles = _calls[key]
    sources = {role: iter(given) for role, given in by_role.items()}
    return callee, [None if role == "-" else next(sources[role]) for role in roles]


def launch(launcher: Any, args: Sequence[Any], written: Sequence[int], grid: Sequence[int]) -> None:
    key, by_role = _sorted(launcher, args, written)
    torch.ops.keel.launch.default(key, *by_role.values(), grid)


def elementwise(op: Any, args: Sequence[Any]) -> list[Tensor]:
    key, by_role = _sorted(op, args)
    return torch.ops.keel.elementwise.default(key, by_role["r"], by_role["n"])  # type: ignore[no-any-return]


def _launch(key: str, written: list[Tensor], read: list[Tensor], numbers: list[Any], grid: list[int]) -> None:
    launcher, args = _in_order(key, w=written, r=read, n=numbers)
    launcher.run(args, grid)


def _elementwise(key: str, given: list[Tensor], numbers: list[Any]) -> list[Tensor]:
    op, args = _in_order(key, r=given, n=numbers)
    results = op.run(*args)
    return list(results) if isinstance(results, tuple) else [results]


def _fake_elementwise(key: str, given: list[Tensor], numbers: list[Any]) -> list[Tensor]:
    op, args = _in_order(key, r=given, n=numbers)
    like = functools.reduce(torch.logical_and, given)  # an op of PyTorch's has the same shape and strides
    return [torch.empty_like(like, dtype=dtype) for dtype in op.examined(args).results]


KERNELS: dict[str, Callable[..., object]] = {"launch": _launch, "elementwise": _elementwise}
torch.library.register_fake("keel::launch", lambda *_: None, lib=_library)
torch.library.register_fake("keel::elementwise", _fake_elementwise, lib=_library)
