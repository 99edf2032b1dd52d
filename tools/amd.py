"""Builds kernels with AMD's compiler, which needs no card: Mesa's RADV offers a null device for any chip.

    python -m tools.amd            the kernels that the rules pick for large models: none may spill registers
    python -m tools.amd --tests    also every kernel that the op tests build, on a software driver

Nothing is run on these devices.
"""

import argparse
import glob
import os
import sys

from torch_keel import lang as k
from torch_keel.drivers.errors import DriverError
from torch_keel.drivers.limits import limits_of
from torch_keel.drivers.vulkan import instance
from torch_keel.drivers.vulkan.driver import Driver
from torch_keel.kernels import attention, convolution
from torch_keel.kernels.attention.tensor_cores import TensorCores
from torch_keel.kernels.gemm.matmul import matmul
from torch_keel.kernels.nn import norms, softmax
from torch_keel.lang.spirv import to_spirv
from torch_keel.lang.target import Lowering
from torch_keel.plans import programs
from torch_keel.plans.plan import Plan

CHIPS = ("renoir", "polaris10", "navi21", "gfx1100")


def plan_models(plan: Plan, element: k.Element) -> None:
    def new(*shape: int, element: k.Element = element):
        return plan.empty(shape, element)

    for m, n, depth in [(8192, 8192, 8192), (4096, 768, 3072), (32, 1000, 2048), (1, 3072, 768), (333, 777, 555)]:
        matmul(plan, new(m, n), new(m, depth), new(n, depth).transpose(), addend=new(n))
        matmul(plan, new(m, n), new(depth, m).transpose(), new(depth, n))
    dense = [(3, 64, 224, 7, 2), (1, 32, 256, 3, 1), (64, 64, 56, 3, 1), (128, 128, 56, 3, 2), (256, 1024, 14, 1, 1)]
    thin = [(1, 64, 3, 128, 7, 1), (1, 128, 4, 64, 3, 1), *((96, 1, 1, 56, taps, 1) for taps in (3, 5, 7))]
    for groups, taken, made, side, taps, stride in [(1, *layer) for layer in dense] + thin:
        x, y = new(64, groups, taken, side, side), new(64, groups, made, side // stride, side // stride)
        weight = new(groups, made, taken, taps, taps)
        window = convolution.Window(*[(n, n) for n in (taps, stride, taps // 2, 1)])
        convolution.forward(plan, y, x, weight, None, window)
        convolution.input_gradient(plan, x, y, weight, None, window)
        convolution.weight_gradient(plan, weight, y, x, window)
    for length in (256, 768, 4096, 50_257):
        x, saved = new(4096, length), [new(4096, 1, element=k.float32) for _ in range(2)]
        softmax.softmax(plan, new(*x.shape), x, 1, "plain")
        norms.standardize(plan, new(*x.shape), saved, x, new(length), new(length), [1], 1e-5)
        norms.input_gradient(plan, new(*x.shape), [x, new(*x.shape), new(length), *saved], [1])
    for length, features, causal in [(512, 32, False), (512, 64, True), (512, 128, True), (1, 128, False)]:
        q, out, grad_q, above = (new(8, 12, 1, length, features) for _ in range(4))
        key, v, *grads = (new(8, 12, 1, 512, features) for _ in range(4))
        sums, seed = new(8, 12, 1, length, 1, element=k.float32), new(element=k.int64)
        problem = attention.Attention(q, key, v, None, causal, 0.1, 0.1, seed)
        attention.forward(plan, out, sums, seed, problem._replace(seed=k.Scalar(0, k.i64)))
        attention.backward(plan, [grad_q, *grads], above, out, sums, problem)


def sources_of_the_tests(paths: list[str]) -> list[tuple]:
    import pytest

    seen, get = {}, programs.Programs.get

    def noting(self, variant, lowering):
        program = get(self, variant, lowering)
        seen[id(program)] = program, (*variant, lowering._replace(checked=False))
        return program

    programs.Programs.get = noting
    if pytest.main(["-q", *paths, "--limits", "gpu"]):
        sys.exit("The op tests did not all pass, so some of their kernels may be missing.")
    programs.Programs.get = get
    # Matrix tiles are cut for one device's shapes, and these chips have none under this driver.
    tiles = [(source, source[2].get("tile")) for _, source in seen.values()]
    return [source for source, tile in tiles if not getattr(tile, "matrix", None) and TensorCores not in (tile or ())]


def build_for(chip: str, sources: list[tuple]) -> bool:
    os.environ["RADV_FORCE_FAMILY"] = chip
    (adapter,) = instance.survey()
    driver, limits = Driver(adapter), limits_of(adapter)  # never closed: a null device cannot be waited for
    plan = Plan("models", programs.Programs(limits, to_spirv), limits)
    for element in (k.float32, k.float16):
        plan_models(plan, element)
    picked = list(dict.fromkeys(step.program for step in plan.steps))
    counts = [driver.statistics(driver.pipeline(each.code, each.uses_subgroups, statistics=True)) for each in picked]
    spilling = [each.name for each, count in zip(picked, counts) if count["Spilled VGPRs"] or count["Scratch size"]]
    failures, foreign = [], 0
    for *source, lowering in sources:
        try:
            program = plan.programs.get(programs.Variant(*source), Lowering(*lowering))
            driver.destroy_pipeline(driver.pipeline(program.code, program.uses_subgroups))
        except (DriverError, k.KernelError) as error:
            # The tests' device has float atomics. For a chip without them, a planner picks another kernel.
            if "this device has no atomic" in str(error):
                foreign += 1
            else:
                failures.append(f"{source[0].__name__}: {error}")
    registers = max(count["VGPRs"] for count in counts)
    print(
        f"{chip}: {len(picked)} kernels of large models, at most {registers} registers, spilling: {spilling or 'none'}"
    )
    if sources:
        tried = len(sources) - foreign
        print(f"  {tried - len(failures)} of {tried} test kernels build; {foreign} more need atomics that it lacks")
        for failure in failures:
            print(f"  {failure}")
    return not spilling and not failures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--tests", nargs="*", metavar="PATH", help="build these tests' kernels too (default: tests/ops)"
    )
    args = parser.parse_args()
    if not (manifests := glob.glob("/usr/share/vulkan/icd.d/radeon_icd*.json")):
        sys.exit("RADV is missing: install mesa-vulkan-drivers")
    sources = [] if args.tests is None else sources_of_the_tests(args.tests or ["tests/ops"])
    os.environ["VK_DRIVER_FILES"] = os.pathsep.join(manifests)  # the loader skips one for another architecture
    results = [build_for(chip, sources) for chip in CHIPS]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
