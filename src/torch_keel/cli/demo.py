"""Train the YOLOv2 backbone for about a minute, and check it against the CPU."""

import argparse
import copy
import math
import statistics
import sys
import time

import torch
from torch import nn
from tqdm import tqdm

from torch_keel.cli.arguments import positive
from torch_keel.cli.workloads.models import DARKNET_OUTPUTS, darknet19
from torch_keel.frontend import NAME, api

BATCH = 8
SIZES = (32, 64, 128, 256)  # five poolings leave one pixel of the first
FEWEST_STEPS, ENOUGH_STEPS, MOST_STEPS = 3, 30, 200
TOLERANCE = 1e-3


def _image_size(text: str) -> int:
    if positive(text) < SIZES[0]:
        raise argparse.ArgumentTypeError(f"the model needs images of at least {SIZES[0]} pixels a side")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--size", type=_image_size, help="pixels a side (default: what the device has time for)")
    parser.add_argument("--steps", type=positive, help="default: what the device has time for")
    parser.add_argument("--seconds", type=positive, default=40, help="time to spend on training (default: 40)")


def _time_a_pass(model: nn.Module, size: int) -> float:
    images = torch.rand(BATCH, 1, size, size).to(NAME)
    start = time.perf_counter()
    model(images).sum().backward()
    api.synchronize()
    return time.perf_counter() - start


def _choose_size(model: nn.Module, seconds: float) -> int:
    """The largest size that leaves time for enough steps. Doubling it makes a step at most four times as long."""
    for size in SIZES[:-1]:
        _time_a_pass(model, size)  # compiles the kernels
        if 4 * _time_a_pass(model, size) * ENOUGH_STEPS > seconds:
            return size
    return SIZES[-1]


def _train(
    model: nn.Module, images: torch.Tensor, targets: torch.Tensor, args: argparse.Namespace
) -> tuple[list[float], list[float]]:
    optimizer = torch.optim.Adam(model.parameters(), 1e-4)
    losses: list[float] = []
    times: list[float] = []
    with tqdm(total=args.steps or MOST_STEPS, unit="step", desc="Training", file=sys.stdout) as bar:
        while len(losses) < bar.total:
            start = time.perf_counter()
            optimizer.zero_grad()
            loss = nn.functional.mse_loss(model(images), targets)
            loss.backward()
            optimizer.step()
            api.synchronize()
            times.append(time.perf_counter() - start)
            losses.append(loss.item())
            if len(times) == 2 and not args.steps:
                bar.total = max(FEWEST_STEPS, min(MOST_STEPS, int(args.seconds / times[-1])))
            bar.set_postfix(loss=f"{losses[-1]:.4f}", refresh=False)
            bar.update()
    return losses, times


def main(args: argparse.Namespace) -> int:
    gpu = api.get_device_properties()
    print(f"Device     {gpu.name} ({gpu.kind}, {gpu.total_memory / 2**30:.1f} GiB)", flush=True)
    torch.manual_seed(0)
    on_cpu = darknet19()
    model = copy.deepcopy(on_cpu).to(NAME)
    size = args.size or _choose_size(model, args.seconds)
    parameters = sum(parameter.numel() for parameter in model.parameters())
    print(f"Model      Darknet-19, the YOLOv2 backbone: {parameters / 1e6:.1f} million parameters")
    print(f"Task       learn random targets for a batch of {BATCH} random {size}x{size} images", flush=True)

    images, targets = torch.rand(BATCH, 1, size, size), torch.rand(BATCH, DARKNET_OUTPUTS)
    losses, times = _train(model, images.to(NAME), targets.to(NAME), args)
    with torch.no_grad():
        expected = nn.functional.mse_loss(on_cpu(images), targets).item()
    error = abs(losses[0] - expected) / expected
    agrees = error <= TOLERANCE

    print(f"Loss       {losses[0]:.4f} at first, {losses[-1]:.4f} after {len(losses)} steps")
    print(f"Speed      {statistics.median(times[1:] or times) * 1e3:,.1f} ms a step")
    verdict = "agrees" if agrees else "DISAGREES (run `keel doctor`)"
    print(f"The CPU    {verdict}: its first loss is {expected:.6f} and Keel's {losses[0]:.6f}, {error:.0e} apart")
    return 0 if agrees and all(map(math.isfinite, losses)) else 1
