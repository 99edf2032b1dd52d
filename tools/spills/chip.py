"""One chip's part, in a process that has that chip's driver loaded."""

import argparse
import itertools
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

from tools.spills.dry import DryDriver
from torch_keel.cli.workloads import catalogue, models
from torch_keel.drivers.errors import DriverError
from torch_keel.drivers.limits import limits_of
from torch_keel.drivers.vulkan.driver import Driver
from torch_keel.plans.plan import Plan
from torch_keel.plans.programs import Program
from torch_keel.runtime import devices
from torch_keel.runtime.device import Device

MOST_SPILLED = {"products and convolutions": 0, "attention": 32}
SETUP = catalogue.Setup("keel")


def train_gpt2(half: bool) -> None:
    """One of its layers, which are all alike, and its head."""
    layer = nn.TransformerEncoderLayer(768, 12, 3072, 0.1, "gelu", batch_first=True, norm_first=True)
    mask = nn.Transformer.generate_square_subsequent_mask(1024, torch.device("keel"))
    with torch.autocast("keel", torch.float16, enabled=half):
        logits = nn.Linear(768, 50257, bias=False)(
            layer(torch.empty(4, 1024, 768, requires_grad=True), mask, None, True)
        )
        F.cross_entropy(logits.flatten(0, 1), torch.zeros(4096, dtype=torch.long)).backward()


def decode_gpt2(half: bool) -> None:
    model = models.Gpt2(50257, 1024, 768, 12, 1).to(torch.float16 if half else torch.float32)
    with torch.no_grad():
        for tokens in (32, 1):
            model(torch.zeros(1, tokens, dtype=torch.long), torch.arange(tokens))


def other_layers(half: bool) -> None:
    """Thin convolutions, heads of other sizes, and long rows. What they spill is reported, and fails nothing."""
    new = partial(torch.empty, dtype=torch.float16 if half else torch.float32, requires_grad=True)
    results = [F.conv2d(new(64, 96, 56, 56), new(96, 1, n, n), padding=n // 2, groups=96) for n in (3, 5, 7)]
    for queries, features in ((512, 32), (512, 128), (1, 128)):
        keys = new(8, 12, 512, features)
        results.append(F.scaled_dot_product_attention(new(8, 12, queries, features), keys, keys))
    results += [F.layer_norm(new(4096, n), [n]).softmax(1) for n in (256, 4096, 50257)]
    for result in results:
        result.backward(torch.empty_like(result))


MODELS: dict[str, Callable[[bool], object]] = {
    "YOLOv2": lambda half: [catalogue.yolo(SETUP, batch, half)() for batch in (8, 64)],
    "ResNet-50": lambda half: catalogue.resnet(SETUP, half)(),
    "BERT": lambda half: catalogue.bert(SETUP, half)(),
    "GPT-2": lambda half: (train_gpt2(half), decode_gpt2(half)),
    "other layers": other_layers,
}


@dataclass
class Kernel:
    """Where a program was first used, and what the compiler made of it."""

    family: str
    label: str
    spilled: int = 0


def family_of(op: str, model: str) -> str:
    if model == "other layers":
        return "others"
    if "attention" in op:
        return "attention"
    is_product = "conv" in op or "linear" in op or op.partition(".")[0].endswith(("mm", "mv", "matmul_backward"))
    return "products and convolutions" if is_product else "others"


def planned_kernels() -> dict[Program, Kernel]:
    """Runs each model, in float32 and under autocast, on a device that only plans."""
    kernels, launch = {}, Plan.launch

    def noting(model, half, plan, *args, **options):
        before = len(plan.steps)
        launch(plan, *args, **options)
        for step in plan.steps[before:]:
            tile = [each for each in options.get("tile", ()) if isinstance(each, int)] or ""
            label = f"{model}{', half' * half}: {plan.name}: {step.program.name} {tile}"
            kernel = Kernel(family_of(plan.name, model), label)
            if kernels.setdefault(step.program, kernel).family == "others" != kernel.family:
                kernels[step.program] = kernel

    with torch.device("keel"):
        for model, half in itertools.product(MODELS, (False, True)):
            Plan.launch = lambda *args, **options: noting(model, half, *args, **options)
            MODELS[model](half)
    return kernels


def spilled(driver: Driver, program: Program) -> int:
    """Registers, by AMD's count; by Intel's, the instructions that spill one."""
    pipeline = driver.pipeline(program.code, program.uses_subgroups, statistics=True)
    counts = driver.statistics(pipeline)
    driver.destroy_pipeline(pipeline)
    return counts["Spill Count"] if "Spill Count" in counts else counts["Spilled VGPRs"]


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("chip")
    parser.add_argument("--matrices", action="store_true")
    parser.add_argument("--verbose", action="store_true")
    args = parser.parse_args()
    (adapter,) = devices.adapters()
    with (
        tempfile.TemporaryDirectory() as cache,
        torch.keel.configure(autotune=False, fallback="error", cache_dir=cache),
    ):
        devices._opened[0] = Device(0, adapter, limits_of(adapter), devices.backend._replace(open=DryDriver))
        kernels = planned_kernels()
    shapes = "x".join(map(str, adapter.matrix_shapes[0])) if adapter.matrix_shapes else "none"
    print(f"{args.chip}: {adapter.name}, {adapter.driver}; subgroups of {adapter.subgroup_size}; matrices: {shapes}")
    problems = [] if bool(adapter.matrix_shapes) == args.matrices else [f"matrices were {'not ' * args.matrices}given"]
    driver = Driver(adapter)  # never closed: a card that is not there cannot be waited for
    for program, kernel in kernels.items():
        try:
            kernel.spilled = spilled(driver, program)
        except DriverError as error:
            problems.append(f"{kernel.label} does not build: {error}")
    for family in (*MOST_SPILLED, "others"):
        members = [kernel for kernel in kernels.values() if kernel.family == family]
        most = max(kernel.spilled for kernel in members)
        print(
            f"  {family}: {len(members)} kernels, {sum(bool(each.spilled) for each in members)} spill, at most {most}"
        )
        for kernel in members:
            if kernel.spilled or (args.verbose and family != "others"):
                print(f"    {kernel.spilled:5} {kernel.label}")
        if most > MOST_SPILLED.get(family, most):
            problems.append(f"{family} may spill at most {MOST_SPILLED[family]}")
    for problem in problems:
        print(f"  FAILED: {problem}")
    sys.exit(bool(problems))


if __name__ == "__main__":
    main()
