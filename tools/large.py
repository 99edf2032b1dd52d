"""Checks and costs that need a large GPU: 60 GB for `elements` and `batches`."""

import argparse
import json
import statistics
import subprocess
import sys
import time
import warnings

import torch
import torch.nn.functional as F

import torch_keel  # noqa: F401
from torch_keel.cli.workloads import models
from torch_keel.runtime.recovery.journal import Journal
from torch_keel.settings import settings

# CUDA needs a process in which Keel is not loaded, so this file's model is run by path.
_ON_CUDA = """
import json, runpy, sys, torch
torch.backends.cudnn.allow_tf32 = False
models, losses = runpy.run_path(sys.argv[1]), []
for batch in json.loads(sys.argv[2]):
    torch.manual_seed(0)
    model, images = models["darknet19"]().cuda(), torch.rand(batch, 1, 256, 256).cuda()
    loss = torch.nn.functional.mse_loss(model(images), torch.rand(batch, models["DARKNET_OUTPUTS"]).cuda())
    loss.backward()
    losses.append([loss.item(), sum(p.grad.square().sum() for p in model.parameters()).sqrt().item()])
print(json.dumps(losses))
"""


def trainer(batch: int):
    torch.manual_seed(0)
    model, images = models.darknet19().to("keel"), torch.rand(batch, 1, 256, 256).to("keel")
    targets, optimizer = (
        torch.rand(batch, models.DARKNET_OUTPUTS).to("keel"),
        torch.optim.Adam(model.parameters(), 1e-4),
    )

    def step() -> float:
        optimizer.zero_grad()
        loss = F.mse_loss(model(images), targets)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step, model


def timed(function) -> tuple[float, object]:
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def elements() -> None:
    side = 2**16 + 8
    rows = (torch.arange(side) % 3).to("keel")
    x = (rows[:, None].to(torch.int8) + rows.to(torch.int8)).half()  # x[i, j] = i % 3 + j % 3
    want = rows.cpu() * side + rows.sum().item()
    assert x.numel() > 2**32 and x.sum(1, dtype=torch.float32).cpu().equal(want.float())
    assert (x * 2 + 1)[-1].cpu().equal(((side - 1) % 3 + rows.cpu()).half() * 2 + 1)
    assert x.flatten().sum(dtype=torch.int64).item() == want.sum().item()
    joined = torch.cat([x[:5], x])
    assert joined[5:].equal(x) and joined[-1, -1].item() == 2 * ((side - 1) % 3)
    del joined
    picker = F.one_hot(torch.tensor([0, 1, 2, side // 2] * 3 + [side - 1] * 4), side).half().to("keel")
    columns = (picker.cpu().float().argmax(1) % 3).half()
    assert (x @ picker.t()).cpu().equal(rows.cpu()[:, None].half() + columns)
    assert x.cpu()[-1, -3:].equal(x[-1, -3:].cpu())
    print(f"elementwise, sums, cat, matmul and a download are right on {x.numel():,} elements")


def batches() -> None:
    sizes = [1, 8, 64, 520]
    said = subprocess.run(
        [sys.executable, "-c", _ON_CUDA, models.__file__, json.dumps(sizes)], capture_output=True, check=True
    )
    for batch, (loss, norm) in zip(sizes, json.loads(said.stdout)):
        torch.keel.reset_peak_memory_stats()
        step, model = trainer(batch)
        first, ours = step(), sum(p.grad.square().sum() for p in model.parameters()).sqrt().item()
        later = [step() for _ in range(3)][-1]
        peak = torch.keel.max_memory_allocated() / 2**30
        print(
            f"batch {batch}: loss {first:.6f} (CUDA {loss:.6f}), then {later:.4f}; "
            f"gradient norm {ours:.4f} ({norm:.4f}); {peak:.1f} GiB"
        )
        assert abs(first - loss) < 1e-4 * loss and abs(ours - norm) < 1e-2 * norm and later < first


def spilling() -> None:
    def run() -> tuple[float, list[float]]:
        torch.keel.empty_cache()
        torch.keel.reset_peak_memory_stats()
        step = trainer(64)[0]
        times, losses = zip(*(timed(step) for _ in range(10)))
        return statistics.median(times[5:]), list(losses)

    free, want = run()
    settings.set("memory_limit", torch.keel.max_memory_allocated() // 2)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tight, got = run()
    assert got == want and torch.keel.max_memory_reserved() <= settings.memory_limit, (got, want)
    print(
        f"under {settings.memory_limit / 2**30:.2f} GiB, half its peak: the same losses, "
        f"{tight * 1e3:.0f} ms a step against {free * 1e3:.0f}"
    )
    settings.set("memory_limit", None)


def recovery() -> None:
    step, snapshots, take = trainer(64)[0], [], Journal.__init__
    plain = statistics.mean([timed(step)[0] for _ in range(80)][30:])
    Journal.__init__ = lambda *args: (snapshots.append(1), take(*args))[1]
    settings.set("recover", True)
    for _ in range(3):
        step()
    times = []
    while len(snapshots) < 4:
        times.append(timed(step)[0])
    settings.set("recover", False)
    print(
        f"recovery: {statistics.mean(times) * 1e3:.1f} ms a step over three snapshots ({sum(times):.0f} s), "
        f"against {plain * 1e3:.1f}"
    )


def small() -> None:
    def make(count: int) -> int:
        held = [torch.zeros(100, 100, device="keel") for _ in range(count)]
        held[-1][0, 0].item()
        return torch.keel.memory_reserved()

    torch.keel.empty_cache()
    share = make(62_500) / (62_500 * 40_000)
    few, many = (min(timed(lambda: make(count))[0] for _ in range(3)) for count in (6250, 62_500))
    print(f"62,500 small tensors: {share:.3f} times their bytes reserved; {many / few:.1f} times the time of 6,250")


CHECKS = {check.__name__: check for check in (small, elements, batches, spilling, recovery)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checks", nargs="*", metavar="check", help=f"default: all of {', '.join(CHECKS)}")
    names = parser.parse_args().checks or list(CHECKS)
    if unknown := [name for name in names if name not in CHECKS]:
        parser.error(f"no such check: {', '.join(unknown)}")
    settings.set("fallback", "error")
    print(torch.keel.get_device_name())
    for name in names:
        CHECKS[name]()


if __name__ == "__main__":
    main()
