"""The one route from Keel to the CPU, for ops with no GPU kernel. It obeys ``KEEL_FALLBACK``."""

import contextlib
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch._ops import OpOverload

from torch_keel.bridge import capturing, derived, generators, registry, tangles
from torch_keel.bridge.arguments import as_tensor, by_name, device_of_tensors, tensors_in
from torch_keel.frontend import NAME, names
from torch_keel.frontend.loading import load_ops
from torch_keel.frontend.mirror import Mirror, is_dense
from torch_keel.settings import settings
from torch_keel.warn import warn

# Arguments that are updated in place, though the schemas do not say so: batch norm's, and one of one op.
_SILENTLY_WRITTEN = {"running_mean", "running_var", ("aten::_saturate_weight_to_fp16", "weight")}

_counts: Counter[str] = Counter()
_warned: set[str] = set()
_lock = threading.RLock()


def fallbacks(reset: bool = False) -> dict[str, int]:
    """How many times each op has run on the CPU, most frequent first. ``reset=True`` starts the count again."""
    with _lock:
        counts = dict(_counts.most_common())
        if reset:
            _counts.clear()
    return counts


def catch_all(op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    """Runs an op that has no kernel registered under its own name."""
    load_ops()  # the first op of all arrives here
    kernel = registry.LIBRARY_OPS.get(op.name()) or derived.registered(op) or derived.route(op)
    if kernel is not None:
        return kernel(*args, **kwargs)
    return run_on_cpu(op, args, kwargs, "Keel has no kernel for it")


def catch_all_for(layout: str) -> Callable[..., Any]:
    """`catch_all` for a kind of tensor that is not dense: see `registry.LAYOUT_OPS`."""

    def run(op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
        load_ops()
        if kernel := registry.LAYOUT_OPS[layout].get(op.name().removeprefix("aten::")):
            return kernel(*args, **kwargs)
        if not op.has_kernel_for_dispatch_key(getattr(torch._C.DispatchKey, f"{layout}CPU")):
            raise NotImplementedError(f"{op.name()} takes no {layout} tensors, on Keel or on the CPU. Make them dense.")
        return run_on_cpu(op, args, kwargs, f"Keel has no kernel for it on {layout} tensors")

    return run


def run_on_cpu(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any], reason: str) -> Any:
    """Runs the op on host copies of its tensors, keeping its in-place, ``out=`` and aliasing rules."""
    if (result := derived.on_bytes(op, args, kwargs)) is not NotImplemented:
        return result
    name = op.name()
    schema = {argument.name: argument for argument in op._schema.arguments}
    values = by_name(op, args, kwargs)
    device = _common_device(name, values)
    if op.is_view:
        raise NotImplementedError(f"{name}: {reason}, and a view cannot come from the CPU fallback.")
    if capturing.observer():  # torch.compile then runs the op, and counts it, eagerly
        raise RuntimeError(f"{name} cannot be captured in a graph: {reason}, so it runs on the CPU.")
    if op._schema.is_mutable and all(map(is_dense, tensors_in(list(values.values())))):
        tangles.needs_cpu(op, args, kwargs)  # if the CPU will refuse an overlap, that is the error to give
    _permit(name, reason)

    outs = [key for key in values if schema[key].is_out]
    written = [key for key in values if schema[key].is_write or _SILENTLY_WRITTEN & {key, (name, key)}]
    with torch._C._AutoDispatchBelowADInplaceOrView(), torch._C._DisableAutocast():
        mirror = Mirror(
            read=tensors_in([value for key, value in values.items() if key not in outs]),
            written=tensors_in([values[key] for key in written]),
        )
        on_host = {key: mirror.to_host(value) for key, value in values.items()}
        _wrap_numbers(op, on_host)
        with _random_state_of(device, op, on_host):
            result = _call(op, on_host, len(args), reason)
        mirror.write_back()
        return mirror.to_device(result, device)


def _common_device(name: str, values: Mapping[str, Any]) -> torch.device:
    found, asked = device_of_tensors(name, values), values.get("device")
    return names.resolve(asked if isinstance(asked, torch.device) else found or torch.device(NAME))


def _permit(name: str, reason: str) -> None:
    mode = settings.fallback
    if mode == "error":
        raise NotImplementedError(
            f"{name}: {reason}, and the CPU fallback is off. Set KEEL_FALLBACK=warn to run this op on the CPU."
        )
    with _lock:
        _counts[name] += 1
        if mode != "warn" or name in _warned:
            return
        _warned.add(name)
    warn(
        f"{name}: {reason}, so it runs on the CPU, which is slower. "
        "KEEL_FALLBACK=allow hides this warning, and KEEL_FALLBACK=error forbids the fallback."
    )


def _wrap_numbers(op: OpOverload, values: dict[str, Any]) -> None:
    """A kernel gets a Python number where its caller wrapped one in a tensor, but few ops take it back that way."""
    if torch._C._should_allow_numbers_as_tensors(op._opname):
        return
    for argument in op._schema.arguments:
        number = values.get(argument.name)
        if isinstance(number, int | float | complex) and argument.type.isSubtypeOf(torch._C.OptionalType.ofTensor()):
            dtype = torch.result_type(tensors_in(list(values.values()))[0], number)
            values[argument.name] = as_tensor(number).to(dtype)


@contextlib.contextmanager
def _random_state_of(device: torch.device, op: OpOverload, values: Mapping[str, Any]) -> Iterator[None]:
    """Lends the device's random state to the CPU: seeding the device fixes the result, and the CPU's state is kept."""
    if torch.Tag.nondeterministic_seeded not in op.tags or values.get("generator") is not None:
        yield
        return
    ours, cpus = generators.default_generator(device.index), torch.default_generator
    with _lock:
        saved = cpus.get_state()
        cpus.set_state(ours.get_state())
        try:
            yield
        finally:
            ours.set_state(cpus.get_state())
            cpus.set_state(saved)


def _convolution_backward(grad: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, *options: Any) -> Any:
    return torch.ops.aten.convolution_backward(grad, x, weight, grad.shape[1:2], *options)


# Ops that PyTorch calls only for other devices.
_ON_CPU: dict[str, Callable[..., Any]] = {
    "aten::convolution_overrideable": torch.convolution,
    "aten::convolution_backward_overrideable": _convolution_backward,
}


def _call(op: OpOverload, values: Mapping[str, Any], positional: int, reason: str) -> Any:
    items = list(values.items())
    try:
        return _ON_CPU.get(op.name(), op)(*[value for _, value in items[:positional]], **dict(items[positional:]))
    except NotImplementedError as error:
        if "'CPU' backend" not in str(error):
            raise
        raise NotImplementedError(f"{op.name()}: {reason}, and the CPU has no kernel to fall back on.") from None
