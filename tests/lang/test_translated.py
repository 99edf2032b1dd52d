"""Kernels for MoltenVK, which turns them into Metal with SPIRV-Cross. `--limits apple` runs every op that way."""

import shutil

import pytest

import harness
from benches import bench
from torch_keel import lang as k
from torch_keel.lang.kernel import trace_kernel
from torch_keel.lang.spirv import to_spirv
from torch_keel.lang.target import Lowering

pytestmark = pytest.mark.skipif(
    not (shutil.which("spirv-cross") and shutil.which("glslangValidator")), reason="needs SPIRV-Cross and glslang"
)


def swap(_, x):
    x[0], x[1] = x[1], x[0]


def swap_and_show(out, x):
    swap(out, x)
    out.store(0, x.load(0, 2))


def compiled(kernel, *signature):
    target = k.Target(harness.APPLES, translated=True)
    return to_spirv(trace_kernel(kernel, (tuple, *signature), {}, 32, target, Lowering()).function, target)


def test_a_load_stays_before_a_later_store():
    with bench(traits=["translated"], backend=harness.BACKENDS["apple"]) as made:
        assert made.prepare(swap_and_show, 1, [5, 6])(1).words[:2].tolist() == [6, 5]


def test_an_atomic_is_given_something_that_has_an_address():
    def count(x):
        x.atomic("add", k.global_id(), 1)

    (line,) = [line for line in harness.translate(compiled(count, k.int32), "-V").splitlines() if "atomicAdd" in line]
    assert "._m0" in line


def test_dividing_an_index_calls_no_function():
    def divide(x, divisor):
        x[0] = k.global_id() // divisor

    metal = harness.translate(compiled(divide, k.int32, k.Divisor), "--msl", "--msl-version", "30000")
    assert "mulhi" not in metal and "spvMulExtended" not in metal and "ulong(" in metal
