"""What is particular to the WebGPU driver. The op tests run on it under KEEL_DRIVER=webgpu."""

import contextlib
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from harness import needs_webgpu
from programs import environment, python
from rig import rig
from torch_keel import lang as k
from torch_keel.drivers.errors import DriverError
from torch_keel.drivers.webgpu.backend import WEBGPU
from torch_keel.drivers.webgpu.child.gathering import Gathering, Piece
from torch_keel.drivers.webgpu.shader import Manifest, completed
from torch_keel.lang.kernel import trace_kernel
from torch_keel.lang.target import Lowering
from torch_keel.lang.wgsl import to_wgsl

SCRIPTS = Path(__file__).with_name("scripts")


def wgsl(kernel, *signature, translated=False):
    target = k.Target(bindings=8, translated=translated)
    traced = trace_kernel(kernel, (tuple, *signature), {}, 32, target, Lowering(bound=True))
    manifest = Manifest.of(code := to_wgsl(traced.function, target).decode())
    return completed(code, manifest, manifest.unshared)


@pytest.mark.parametrize(("is_loaded", "has_barrier"), [(True, True), (True, False), (False, True)])
def test_the_workgroup_votes_only_where_a_loaded_value_decides_a_barrier(is_loaded, has_barrier):
    def kernel(x, count):
        with k.loop(x[0] if is_loaded else count) as i:
            x[i + 1] = i
            if has_barrier:
                k.barrier()

    assert ("if agreed(" in wgsl(kernel, k.int32, int)) == (is_loaded and has_barrier)


@pytest.mark.parametrize("translated", [False, True])
def test_a_binding_is_as_wide_as_its_stores_allow(translated):
    def kernel(out, x, narrow):
        out.store(0, x.load(0, 4))
        out[4] = narrow[0] = x[4]

    source = wgsl(kernel, k.int32, k.int32, k.int8, translated=translated)
    assert f"slab0: array<{'u32' if translated else 'vec4<u32>'}>" in source
    assert "slab1: array<vec4<u32>>" in source and "slab2: array<atomic<u32>>" in source


def test_gathering_keeps_alignment_and_joins_pieces_that_overlap():
    pieces = [Piece((n << 32) + 20, (n << 32) + 20 + 100 * n, False) for n in range(1, 6)]
    pieces.append(Piece((1 << 32) + 100, (1 << 32) + 130, True))
    gathering = Gathering(pieces, bindings=3, largest=1024)
    assert gathering.kept == {5: 0, 4: 1} and len(gathering.sizes) == 1
    assert [piece.is_written for piece, _, _ in gathering.moves] == [True, False, False]
    moved = [piece.start + gathering.shift(piece.start) for piece in pieces]
    assert [divmod(each, 2**32) for each in moved] == [(2, 4), (2, 132), (2, 340), (1, 20), (0, 20), (2, 84)]
    with pytest.raises(DriverError, match="1 bindings of 1,024"):
        Gathering(pieces, bindings=1, largest=1024)


@needs_webgpu
def test_a_kernel_that_the_compiler_refuses_raises_and_names_the_op():
    def emit(function, target):
        return to_wgsl(function, target) + b"nonsense" * (function.name == "refused")

    def refused(target, source, count, amount):
        target[0] = source[0]

    with rig(backend=WEBGPU._replace(emit=emit)) as r:
        source = r.put(np.ones(64))
        with pytest.raises(RuntimeError, match="add_one: .* could not compile the kernel refused: .*nonsense"):
            r.get(r.add_one(source, routine=r.routine(64, kernel=refused)))
        assert r.get(r.add_one(source))[0] == 2


@needs_webgpu
def test_launches_that_reach_more_than_the_bindings_hold():
    python(SCRIPTS / "few_bindings.py", KEEL_DRIVER="webgpu")


@needs_webgpu
def test_killing_the_child_is_a_loss_and_killing_the_parent_ends_the_child():
    command, variables = [sys.executable, SCRIPTS / "killed_child.py"], environment(KEEL_DRIVER="webgpu")
    with subprocess.Popen(command, env=variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        child = psutil.Process(int(parent.stdout.readline()))
        parent.kill()
        with contextlib.suppress(psutil.NoSuchProcess):
            deadline = time.monotonic() + 30
            while child.status() != psutil.STATUS_ZOMBIE:
                assert time.monotonic() < deadline
                time.sleep(0.02)
