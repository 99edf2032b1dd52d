"""Seeded random programs of views, in-place ops, frees and copies, on several threads, against the CPU.

A software driver runs launches one after another, so only real hardware can show a missing barrier here.
"""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from torch_keel.runtime import devices


def program(seed, device, steps, size):
    chance = random.Random(seed)
    pool = [torch.arange(size, dtype=torch.int32).add(i).to(device) for i in range(6)]
    reads, half = [], size // 2
    for _ in range(steps):
        i, j, n = chance.sample(range(len(pool)), 3)
        match chance.randrange(8):
            case 0:
                pool[i] = pool[j] + pool[n]  # frees a block that launches may still be reading
            case 1:
                pool[i].sub_(pool[j])
            case 2:
                pool[i][:half].copy_(pool[j][half:])
            case 3:
                pool[i].view(64, -1).t().add_(pool[j].view(-1, 64))
            case 4:
                pool[i][half:].copy_(torch.full((half,), chance.randrange(99), dtype=torch.int32))
            case 5:
                pool[i] = torch.cat([pool[j][half:], pool[n][:half]])
            case 6:
                pool[i].add_(pool[j].sum(dtype=torch.int32))
            case 7 if chance.random() < 0.2:
                reads.append(pool[i][-64:].to("cpu", copy=True))
    return torch.cat(reads + [each.cpu() for each in pool])


@pytest.mark.parametrize("first_seed", [0, 4])
def test_random_programs_on_threads(first_seed):
    emulated = devices.get(0).adapter.kind == "software"
    steps, size = (120, 4096) if emulated else (1500, 2 ** (14 + first_seed + 2))
    seeds = range(first_seed, first_seed + 4)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda seed: program(seed, "keel", steps, size), seeds))
    for seed, result in zip(seeds, results):
        assert result.equal(program(seed, "cpu", steps, size))


def test_what_is_computed_from_a_bad_index_raises_until_it_is_overwritten():
    table, good = torch.ones(4, 2, device="keel"), torch.zeros(3, 2, device="keel")
    spoiled = torch.nn.functional.embedding(torch.tensor([0, 9, 1]).to("keel"), table) + 1
    for _ in range(2):
        with pytest.raises(IndexError, match="embedding"):
            (spoiled * 2).sum().item()
    assert table.sum().item() == 8
    assert spoiled.copy_(good).sum().item() == 0
