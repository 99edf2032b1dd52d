"""Millions of launches from several threads. Driver objects must stay constant, and resident memory flat.

python -m tools.soak [--launches 5000000] [--threads 4]
"""

import argparse
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import torch

import torch_keel  # noqa: F401
from torch_keel.drivers.vulkan import api
from torch_keel.runtime import devices

ROUNDS, WARM_UP = 20, 2
MOST_GROWTH = 16 * 2**20
LAUNCHES_A_TURN = 100


def work(turns: int) -> None:
    count = torch.zeros(64, dtype=torch.int64, device="keel")
    for turn in range(turns):
        pieces = [torch.ones(1 + (turn + i) % 7, dtype=torch.int64).to("keel") for i in range(3)]
        count += torch.cat(pieces).max()
        for _ in range(LAUNCHES_A_TURN - 6):
            count = count + 1
    assert count.cpu().eq(turns * (LAUNCHES_A_TURN - 5)).all()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--launches", type=int, default=5_000_000)
    parser.add_argument("--threads", type=int, default=4)
    args = parser.parse_args()
    made, call = [0], api.call

    def counting(name: str, *values: object) -> int:
        made[0] += name.startswith(("vkCreate", "vkAllocate"))
        return call(name, *values)

    api.call = counting
    turns, seen, start = -(-args.launches // (ROUNDS * args.threads * LAUNCHES_A_TURN)), [], time.perf_counter()
    with ThreadPoolExecutor(args.threads) as pool:
        for _ in range(ROUNDS):
            list(pool.map(work, [turns] * args.threads))
            seen.append((made[0], psutil.Process().memory_info().rss))
    (objects, resident), device = seen[WARM_UP - 1], devices.get(0)
    growth = max(size for _, size in seen[WARM_UP:]) - resident
    print(
        f"{device.adapter.name}: {device.memory_stats()['launches']:,} launches in {time.perf_counter() - start:.0f} s"
    )
    print(f"driver objects: {objects} in warm-up, {made[0] - objects} after; resident growth {growth / 2**20:.1f} MiB")
    sys.exit(made[0] > objects or growth > MOST_GROWTH)


if __name__ == "__main__":
    main()
