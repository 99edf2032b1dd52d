"""Which tiles suit a kernel on a device, likeliest first."""

from __future__ import annotations

from torch_keel import lang as k
from torch_keel.kernels.attention.engine import Job, Tile
from torch_keel.kernels.attention.few_rows import FewRows, run_of
from torch_keel.kernels.attention.registers import Registers
from torch_keel.kernels.attention.tensor_cores import InPlace, ThroughScratch
from torch_keel.kernels.gemm.tiles import has_few_registers, uses_tensor_cores
from torch_keel.kernels.general.coordinates import ceil_div, power_of_two

_IN_REGISTERS = [
    Tile(Registers, 128, 64, 64, 8, 64),
    Tile(Registers, 128, 64, 64, 16, 64),
    Tile(Registers, 128, 64, 64, 8, 32),
    Tile(Registers, 128, 64, 32, 8, 32),
    Tile(Registers, 128, 64, 64, 16, 32),
    Tile(Registers, 128, 32, 64, 16, 32),
    Tile(Registers, 256, 64, 64, 16, 32),
    Tile(Registers, 128, 32, 32, 8, 16),
]
_EMULATED = [Tile(Registers, 64, 32, 16, 4, 16), Tile(Registers, 64, 16, 32, 8, 16)]
# The rows of a subgroup as a multiple of the fewest, columns, and whether to fetch ahead.
_THROUGH_SCRATCH = [(1, 64, True), (2, 32, True), (1, 64, False), (1, 32, True), (1, 32, False), (1, 16, False)]
_SUBGROUPS = 4
# Subgroups, columns, and whether to fetch ahead. Larger tiles are no quicker, and take seconds to compile.
_IN_PLACE = [(8, 32, True), (4, 32, True), (8, 64, True), (4, 32, False), (4, 16, False)]
_FEW_ROWS = 8
_EMULATED_REGISTERS = 256  # it has no limit, but compiling takes long
_MATRIX_COPIES = 16  # registers that the compilers of devices with few were found to take beyond the engine's count
_NOTES = 24  # bytes of shared memory for each streamed query


def _for_few_rows(target: k.Target, job: Job, rows: int) -> list[Tile]:
    lanes = min(target.subgroup_size, power_of_two(ceil_div(max(job.features), run_of(job.element))))
    size = target.group_size(max(4 * target.subgroup_size, 32 if target.emulated else 256))
    heights = [height for height in (4, 2, 1) if height <= power_of_two(rows)]
    depths = (2,) if target.emulated else (4, 2)
    return [Tile(FewRows, size, height, size // lanes * each, lanes) for height in heights for each in depths]


def _on_tensor_cores(target: k.Target) -> list[Tile]:
    lanes, (tall, wide, deep) = target.subgroup_size, target.matrix_shapes[0]
    if target.matrix_layout:
        return [Tile(InPlace, count * lanes, count * tall, columns, ahead=ahead) for count, columns, ahead in _IN_PLACE]
    height = max(tall, lanes // 4)  # a lane takes 8 to 32 scores, in runs of 8 from strips of 32 columns
    return [
        Tile(ThroughScratch, _SUBGROUPS * lanes, _SUBGROUPS * height * times, columns, ahead=ahead)
        for times, columns, ahead in _THROUGH_SCRATCH
        if 8 <= height * times * columns // lanes <= 32 and max(wide, deep) <= columns and wide <= 32
    ]


def _fits(target: k.Target, job: Job, tile: Tile, owns_keys: bool) -> bool:
    shared, registers, _ = tile.engine.needs(tile, job, target)
    registers += _MATRIX_COPIES * (tile.engine is ThroughScratch and has_few_registers(target))
    return (
        shared + owns_keys * _NOTES * tile.columns <= target.shared_memory
        and registers <= (_EMULATED_REGISTERS if target.emulated else target.registers)
        and owns_keys * tile.columns <= tile.size <= target.max_invocations
    )


def fitting(target: k.Target, job: Job, rows: int, owns_keys: bool, apart: bool = False) -> list[Tile]:
    """There are none if the heads are too large. If there are few rows, `apart` asks for tiles of one."""
    few = _for_few_rows(target, job, 1 if apart else rows) if rows <= _FEW_ROWS and not owns_keys else []
    if uses_tensor_cores(target, job.element):
        usual = _on_tensor_cores(target)
    else:
        usual = _EMULATED if target.emulated else _IN_REGISTERS
        usual = [tile for tile in usual if tile.depth <= max(32, *job.features)]
    few, usual = ([tile for tile in some if _fits(target, job, tile, owns_keys)] for some in (few, usual))
    return few[:1] or usual
