"""Measures the share of a DistributedDataParallel step that waits on communication.

    torchrun --standalone --nproc-per-node 2 tools/ddp_wait.py [--batch 64] [--size 224] [--steps 10]

It trains ResNet-50 with and without the exchange of gradients, and times that exchange alone.
"""

import argparse
import contextlib
import json
import os
import statistics
import time

import torch
import torch.distributed as dist

from torch_keel.cli.workloads.models import resnet50


def median_ms(action, steps):
    times = []
    for _ in range(2 + steps):  # the first two compile kernels and settle the buckets
        dist.barrier()
        start = time.perf_counter()
        action()
        torch.keel.synchronize()
        times.append(time.perf_counter() - start)
    return round(statistics.median(times[2:]) * 1e3, 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in {"batch": 64, "size": 224, "steps": 10}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    dist.init_process_group("gloo")
    torch.keel.set_device(int(os.environ["LOCAL_RANK"]) % torch.keel.device_count())
    model = torch.nn.parallel.DistributedDataParallel(resnet50().to("keel"))
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9)
    images = torch.rand(args.batch, 3, args.size, args.size).to("keel")
    labels = torch.randint(1000, (args.batch,)).to("keel")
    gradients = torch.zeros(sum(parameter.numel() for parameter in model.parameters()), device="keel")

    def step(context):
        optimizer.zero_grad()
        with context():
            torch.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()

    together = median_ms(lambda: step(contextlib.nullcontext), args.steps)
    apart = median_ms(lambda: step(model.no_sync), args.steps)
    exchange = median_ms(lambda: dist.all_reduce(gradients), args.steps)
    if dist.get_rank() == 0:
        figures = {"step_ms": together, "without_exchange_ms": apart, "exchange_alone_ms": exchange}
        waiting = round(1 - apart / together, 3)
        print(json.dumps({"device": torch.keel.get_device_name(), **vars(args), **figures, "waiting": waiting}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
