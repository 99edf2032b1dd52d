"""One of two processes. The argument is the group's address, and RANK says which process this is."""

import contextlib
import copy
import gc
import os
import sys
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import torch_keel  # noqa: F401

warnings.simplefilter("ignore", FutureWarning)
rank = int(os.environ["RANK"])
torch.keel.set_device(rank % torch.keel.device_count())
with pytest.raises(RuntimeError, match="gloo"):
    dist.init_process_group("nccl", f"{sys.argv[1]}-{rank}", rank=0, world_size=1)
dist.init_process_group("gloo", sys.argv[1], timedelta(minutes=5), 2, rank)


def collectives(device):
    """Every buffer that each call was given, after it."""
    buffers = []

    def new(rows=2):
        values = torch.arange(rows * 3.0).view(rows, 3) + 10 * rank + 100 * len(buffers)
        buffers.append(values.to(device))
        return buffers[-1]

    dist.all_reduce(new())
    dist.all_reduce(new(), dist.ReduceOp.MAX)
    dist.broadcast(new(), 1)
    dist.reduce(new(), 0)
    dist.all_gather([new(), new()], new())
    dist.all_gather_into_tensor(new(4), new())
    dist.reduce_scatter_tensor(new(), new(4))
    dist.all_to_all_single(new(), new())
    dist.gather(new(), [new(), new()] if rank == 0 else None)
    dist.scatter(new(), [new(), new()] if rank == 0 else None)
    works = [dist.irecv(new(), 1 - rank), dist.all_reduce(new(), async_op=True), dist.isend(new(), 1 - rank)]
    gc.collect()
    for work in works:
        work.wait()
    assert dist.send(new(), 0) is None if rank else dist.recv(new()) == 1
    buffers += dist.all_reduce(new().clone(), async_op=True).get_future().wait()
    dist.barrier()
    assert all(buffer.device.type == device for buffer in buffers)
    return [buffer.tolist() for buffer in buffers]


assert collectives("keel") == collectives("cpu")


class Network(nn.Module):
    def __init__(self, norm, unused):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(4, 4), nn.BatchNorm1d(4) if norm else nn.Identity(), nn.ReLU(), nn.Linear(4, 4)
        )
        self.unused = nn.Linear(4, 4) if unused else None

    def forward(self, x):
        return self.layers(x).square().mean()


def trains_like_one_cpu_process(steps, norm=False, unused=False, accumulate=1, zero=False):
    torch.manual_seed(0)
    alone = Network(norm, unused)
    model = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(alone)).to("keel")
    shared = DistributedDataParallel(
        model, [torch.keel.current_device()], find_unused_parameters=unused, bucket_cap_mb=1e-5
    )
    options = {"lr": 0.1, "momentum": 0.9}
    optimizers = [
        torch.optim.SGD(alone.parameters(), **options),
        ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, **options)
        if zero
        else torch.optim.SGD(model.parameters(), **options),
    ]
    for _ in range(steps):
        for remaining in reversed(range(accumulate)):
            x = torch.randn(12, 4)
            alone(x).backward()
            with shared.no_sync() if remaining else contextlib.nullcontext():
                shared(x.chunk(2)[rank]).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    torch.testing.assert_close(model.state_dict(), alone.state_dict(), check_device=False, rtol=1e-4, atol=1e-5)


trains_like_one_cpu_process(20)
trains_like_one_cpu_process(3, unused=True, accumulate=2)
trains_like_one_cpu_process(3, zero=True)
trains_like_one_cpu_process(3, norm=True)


def shards_like_one_cpu_process():
    torch.manual_seed(0)
    alone = Network(norm=False, unused=False)
    model = copy.deepcopy(alone).to("keel")
    for part in (model.layers[0], model):
        fully_shard(part)
    for x in torch.randn(2, 12, 4):
        alone(x).backward()
        model(x.chunk(2)[rank].to("keel")).backward()
    gradients = [p.grad.full_tensor().cpu() for p in model.parameters()]
    torch.testing.assert_close(gradients, [p.grad for p in alone.parameters()])


if hasattr(torch.UntypedStorage, "_swap_data_ptr_"):  # older versions cannot resize a Keel storage
    shards_like_one_cpu_process()

# A rank that dies is an error for the other, whether it waits at once or later. Under Wine, gloo sees it only when
# the group's time is up, for CPU tensors too.
dist.barrier()
group = dist.new_group(timeout=timedelta(seconds=15)) if sys.platform == "win32" else None
dist.barrier()
if rank == 1:
    os._exit(0)
x = torch.ones(3).to("keel")
with pytest.raises(RuntimeError):
    dist.all_reduce(x, group=group)
with pytest.raises(RuntimeError):
    dist.all_reduce(x, group=group, async_op=True).get_future().wait()
assert x.tolist() == [1, 1, 1]
