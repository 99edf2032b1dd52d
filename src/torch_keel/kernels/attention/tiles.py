"""Which tiles suit a kernel on a device, likeliest first."""

from __future__ import annotations

from torch_keel import lang as k
from torch_keel.kernels.attention.engine import Job, Tile
from torch_keel.kernels.attention.few_rows import FewRows, run_of
from torch_keel.kernels.attention.registers import Registers
from torch_keel.kernels.attention.tensor_cores import TensorCores
from torch_keel.kernels.gemm.tiles import uses_tensor_cores
from torch_keel.kernels.layout import ceil_div, power_of_two

_IN_REGISTERS = [
    Tile(Registers, 128, 128, 64, 8, 32),
    Tile(Registers, 128, 64, 64, 8, 32),
    Tile(Registers, 128, 64, 64, 16, 32),
    Tile(Registers, 256, 64, 64, 16, 32),
    Tile(Registers, 128, 64, 32, 8, 32),
    Tile(Registers, 128, 32, 64, 16, 32),
    Tile(Registers, 128, 32, 32, 8, 16),
    Tile(Registers, 128, 16, 32, 16, 16),
]
_EMULATED = [Tile(Registers, 64, 32, 16, 4, 16), Tile(Registers, 64, 8, 32, 8, 16)]
# Subgroups, the rows of each as a multiple of the fewest, columns, and whether to fetch ahead.
_ON_TENSOR_CORES = [
    (4, 2, 64, False),
    (4, 2, 32, True),
    (4, 1, 64, True),
    (4, 1, 64, False),
    (4, 1, 32, True),
    (4, 1, 32, False),
    (4, 1, 16, False),
    (2, 1, 32, False),
]
_FEW_ROWS = 8
_SPARE_REGISTERS = 48  # for addresses, and values on their way
_NOTES = 24  # bytes of shared memory for each streamed query


def _for_few_rows(target: k.Target, job: Job, rows: int) -> list[Tile]:
    lanes = min(target.subgroup_size, power_of_two(ceil_div(max(job.features), run_of(job.element))))
    size = target.group_size(max(4 * target.subgroup_size, 32 if target.emulated else 256))
    heights = [height for height in (4, 2, 1) if height <= power_of_two(rows)]
    depths = (2,) if target.emulated else (4, 2)
    return [Tile(FewRows, size, height, size // lanes * each, lanes) for height in heights for each in depths]


def _on_tensor_cores(target: k.Target) -> list[Tile]:
    lanes, (tall, wide, deep) = target.subgroup_size, target.matrix_shapes[0]
    height = max(tall, lanes // 4)  # a lane takes runs of 8 from strips of 32 columns
    return [
        Tile(TensorCores, subgroups * lanes, subgroups * height * times, columns, ahead=ahead)
        for subgroups, times, columns, ahead in _ON_TENSOR_CORES
        if columns >= max(wide, deep, 8 * lanes // (height * times)) and wide <= 32
    ]


def _fits(target: k.Target, job: Job, tile: Tile, owns_keys: bool) -> bool:
    shared, registers, _ = tile.engine.needs(tile, job, target)
    return (
        shared + owns_keys * _NOTES * tile.columns <= target.shared_memory
        and (target.emulated or registers + _SPARE_REGISTERS <= target.registers)
        and registers <= 256
        and owns_keys * tile.columns <= tile.size <= target.max_invocations
    )


def fitting(target: k.Target, job: Job, heads: int, rows: int, owns_keys: bool) -> list[Tile]:
    """There are none if the heads are too large."""
    if rows <= _FEW_ROWS and not owns_keys:
        if found := [tile for tile in _for_few_rows(target, job, rows) if _fits(target, job, tile, False)]:
            return found[:1]
    if uses_tensor_cores(target, job.element):
        tiles = _on_tensor_cores(target)
    else:
        tiles = _EMULATED if target.emulated else _IN_REGISTERS
    tiles = [tile for tile in tiles if _fits(target, job, tile, owns_keys)]
    # Tall tiles come last if they would be half empty, or too few to fill the device.
    return sorted(
        tiles,
        key=lambda t: t.rows > 64 and (2 * rows <= t.rows or heads * ceil_div(rows, t.rows) < 2 * target.parallel),
    )
