"""What the tests share: comparing with the CPU, running one kernel, and devices with meaner limits."""

import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

from torch_keel.bridge.planning import operation
from torch_keel.drivers.limits import limits_of
from torch_keel.drivers.makers import INTEL, REGISTERS
from torch_keel.lang.spirv import to_spirv
from torch_keel.runtime import devices

BASICS = frozenset({"int64", "storage8", "storage16", "half_conversion"})
APPLES = BASICS | {"float16", "subgroups", "full_subgroups", "pinned_subgroups", "timestamps", "float_atomics"}
APPLES |= {f"{mode}{bits}" for mode in ("special_values", "round_even") for bits in (16, 32)}

needs_webgpu = pytest.mark.skipif(not devices.has_webgpu(), reason="needs the webgpu extra")


def _checked(adapter):
    return adapter, replace(limits_of(adapter), checked=True)


def _tiny(adapter):
    """Pages of 4 KiB, three workgroups an axis, slices of a millisecond, and 64-bit indices."""
    limits = limits_of(adapter)
    target = replace(limits.target, page_bits=12)
    small = {"largest_block": 4096, "max_groups": 3, "slice_seconds": 1e-3, "staging_bytes": 2**18}
    return adapter, replace(limits, target=target, always_wide=True, checked=True, **small)


def _bare(adapter):
    """No optional feature but 64-bit integers and narrow storage, and the smallest limits that Vulkan allows."""
    least = {"subgroup_size": 1, "shared_memory": 16384, "max_invocations": 128, "push_bytes": 128}
    return _checked(replace(adapter, features=adapter.features & BASICS, matrix_shapes=(), **least))


def _as_gpu(adapter):
    """The variants that a large GPU gets."""
    adapter, limits = _checked(adapter)
    target = replace(limits.target, emulated=False, mesa_bugs=False, parallel=128, registers=255)
    return adapter, replace(limits, target=target)


def _as_intel(adapter):
    """The variants that a GPU with few registers gets."""
    adapter, limits = _as_gpu(adapter)
    return adapter, replace(limits, target=replace(limits.target, registers=REGISTERS[INTEL]))


def _words(adapter):
    """No 64-bit integers, no 8- or 16-bit storage, and halves converted by hand."""
    return _checked(adapter.without(BASICS, "a test"))


def _as_apple(adapter):
    """An M1's features, and the variants that it gets. Checking would keep in place the loads that are at stake."""
    adapter = replace(adapter, features=adapter.features & APPLES, matrix_shapes=(), shared_memory=32768)
    limits = limits_of(replace(adapter, traits=adapter.traits | {"translated"}))
    return adapter, replace(limits, target=replace(limits.target, emulated=False, parallel=16))


def _run(command, given):
    done = subprocess.run(command, input=given, capture_output=True)
    assert not done.returncode, f"{command[0]}: {done.stdout.decode()[-2000:]}{done.stderr.decode()}"
    return done.stdout


def translate(code, *options):
    """SPIR-V as text, by SPIRV-Cross. MoltenVK does this, and Metal and GLSL share the code that orders expressions."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.spv").write_bytes(code)
        return _run(["spirv-cross", str(Path(folder, "kernel.spv")), *options], None).decode()


def _round_trip(function, target):
    with tempfile.TemporaryDirectory() as folder:
        text, result = translate(to_spirv(function, target), "--vulkan-semantics"), Path(folder, "kernel.spv")
        # Metal keeps a chain of fma in order. GLSL keeps only precise sums and products so.
        kept = "float kept_fma(float a, float b, float c) { precise float sum = a * b + c; return sum; }\n"
        text = text.replace("fma(", "kept_fma(").replace("void main()", f"{kept}void main()")
        _run(["glslangValidator", *"--stdin -S comp --target-env vulkan1.2 -o".split(), str(result)], text.encode())
        return result.read_bytes()


LIMITS = {
    "plain": devices.configure,
    "checked": _checked,
    "tiny": _tiny,
    "bare": _bare,
    "gpu": _as_gpu,
    "intel": _as_intel,
    "words": _words,
    "apple": _as_apple,
}
BACKENDS = {"apple": devices.backend._replace(emit=_round_trip)}


def has(feature):
    return feature in devices.get(0).adapter.features


def to_keel(x):
    """A copy with the same strides and offset, gaps included."""
    if not isinstance(x, torch.Tensor):
        return x
    whole = torch.empty(0, dtype=x.dtype).set_(x.untyped_storage()).to("keel")
    moved = whole.as_strided(x.shape, x.stride(), x.storage_offset()).detach()
    return (moved.conj() if x.is_conj() else moved).requires_grad_(x.requires_grad)


def same_as_cpu(function, *args, rtol=None, atol=None, strides=False, **kwargs):
    """Compares the results, the arguments afterwards, and the gradients of those that require one.

    Skips where the device lacks a feature that the op needs, such as float64.
    """
    moved_args, moved_kwargs = tree_map(to_keel, (args, kwargs))
    try:
        got = function(*moved_args, **moved_kwargs)
    except NotImplementedError as error:
        if "this device has no" not in str(error):
            raise
        pytest.skip(str(error))
    want = function(*args, **kwargs)
    outputs = list(zip(tree_leaves(got), tree_leaves(want), strict=True))
    inputs = list(zip(tree_leaves((moved_args, moved_kwargs)), tree_leaves((args, kwargs)), strict=True))
    pairs = [(g, w) for g, w in outputs + inputs if isinstance(w, torch.Tensor)]
    roots = [(g, w) for g, w in outputs if isinstance(w, torch.Tensor) and w.requires_grad]
    leaves = [(g, w) for g, w in inputs if isinstance(w, torch.Tensor) and w.requires_grad]
    if roots and leaves:
        seeds = [torch.randn_like(w) for _, w in roots]
        ours = torch.autograd.grad([g for g, _ in roots], [g for g, _ in leaves], [s.to("keel") for s in seeds])
        pairs += zip(ours, torch.autograd.grad([w for _, w in roots], [w for _, w in leaves], seeds))
    for g, w in pairs:
        assert g.device.type == "keel"
        torch.testing.assert_close(g.detach().cpu(), w.detach(), rtol=rtol, atol=atol, equal_nan=True)
    for g, w in outputs:
        if not isinstance(w, torch.Tensor):
            assert g == w
        elif strides:
            assert [s for s, n in zip(g.stride(), g.shape) if n > 1] == [
                s for s, n in zip(w.stride(), w.shape) if n > 1
            ]


def outcome_on_both(function):
    """What a function of the device's name gives, or the type of what it raises: the same on both."""
    outcomes = []
    for device in ("keel", "cpu"):
        try:
            outcomes.append(function(device).tolist())
        except Exception as error:
            outcomes.append(type(error))
    assert outcomes[0] == outcomes[1]
    return outcomes[0]


def run_planner(planner, *args):
    """Runs `planner(plan, *views)` on copies of CPU tensors, and brings its results back."""
    results = operation(planner, "test")(*tree_map(to_keel, args))
    return tree_map(lambda x: x.cpu() if isinstance(x, torch.Tensor) else x, results)
