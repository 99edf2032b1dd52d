"""Which tiles suit a product, and how far to split its depth: a small model of the device ranks them."""

from __future__ import annotations

import functools

from torch_keel import lang as k
from torch_keel.kernels.gemm import registers, tensor_cores
from torch_keel.kernels.gemm.formats import TABLE_BYTES
from torch_keel.kernels.gemm.operands import Matrix, Operand
from torch_keel.kernels.gemm.packed import Packed, Right
from torch_keel.kernels.gemm.schedule import Tile
from torch_keel.kernels.general.coordinates import ceil_div
from torch_keel.plans.plan import Choice, Ranking

# With each tile, its speed when the device is full, against the first one's.
_IN_REGISTERS = {
    Tile(128, 128, 16, 8, 8): 1.0,
    Tile(64, 128, 16, 8, 8): 0.99,
    Tile(128, 64, 16, 8, 8): 0.97,
    Tile(64, 64, 16, 4, 8): 0.82,
    Tile(32, 128, 16, 4, 8): 0.79,
    Tile(128, 32, 16, 8, 4): 0.77,
    Tile(32, 32, 16, 4, 4): 0.55,
}
# Where 64 sums would spill. These speeds are estimates, from each tile's loads for a multiplication.
_IN_FEW_REGISTERS = {
    Tile(64, 128, 16, 4, 8): 1.0,
    Tile(128, 64, 16, 8, 4): 1.0,
    Tile(64, 64, 16, 4, 8): 0.92,
    Tile(32, 128, 16, 4, 8): 0.88,
    Tile(128, 32, 16, 8, 4): 0.88,
    Tile(32, 32, 16, 4, 4): 0.62,
}
_ENOUGH_REGISTERS = 128
_LARGE_NUMBERS = {Tile(64, 64, 8, 4, 4): 1.0, Tile(32, 32, 8, 4, 4): 0.7}
_EMULATED = {Tile(64, 64, 16, 8, 8): 1.0, Tile(16, 16, 16, 4, 4): 0.4}
_ON_TENSOR_CORES = {
    Tile(128, 128, 64, 64, 64): 1.0,
    Tile(128, 128, 32, 64, 64, 2): 0.93,
    Tile(64, 128, 64, 32, 64): 0.76,
    Tile(128, 64, 64, 64, 32): 0.76,
    Tile(64, 128, 32, 32, 64, 2): 0.7,
    Tile(128, 64, 32, 64, 32, 2): 0.7,
    Tile(64, 64, 32, 32, 32, 2): 0.55,
    Tile(32, 128, 64, 32, 32): 0.48,
    Tile(128, 32, 32, 32, 32, 2): 0.45,
    Tile(16, 64, 128, 16, 16): 0.3,  # for a few rows, where long runs of each weight's row suit the memory
    Tile(32, 32, 32, 16, 16, 2): 0.25,
}
# With few registers, more sums for a subgroup spill, and so do more elements for a lane to gather. These speeds are
# estimates too.
_ON_TENSOR_CORES_IN_FEW_REGISTERS = {
    Tile(64, 128, 32, 16, 16, 2): 0.5,
    Tile(64, 64, 32, 16, 16, 2): 0.45,
    Tile(32, 128, 32, 8, 16, 2): 0.35,
    Tile(128, 32, 32, 8, 16, 2): 0.35,
    Tile(32, 32, 32, 8, 16, 2): 0.25,
}
_MOST_MATRICES = 16  # of sums, in one subgroup's registers
_BESIDE_SUMS = 64  # registers, for operands on their way and their addresses
TENSOR_CORE_GAIN = 7
_STARTING_DEPTH = 48  # a tile's first fetch and its epilogue cost about as much as this much depth
_PARTIAL_SUM = 0.4  # writing and reading one, in multiplications on one core
_SECOND_LAUNCH = 6e5
_WORTH_TUNING = 1e7  # about 60 microseconds
_MOST_TRIED = 4


def uses_tensor_cores(target: k.Target, element: k.Element) -> bool:
    feature = {k.float16: "matrices", k.bfloat16: "bfloat16_matrices"}.get(element)
    return feature in target.features and not target.emulated


def has_few_registers(target: k.Target) -> bool:
    return target.registers < _ENOUGH_REGISTERS


def _on_tensor_cores(target: k.Target) -> dict[Tile, float]:
    shape = target.matrix_shapes[0]
    most = min(_MOST_MATRICES * shape[0] * shape[1], (target.registers - _BESIDE_SUMS) * target.subgroup_size)
    tiles = _ON_TENSOR_CORES_IN_FEW_REGISTERS if has_few_registers(target) else _ON_TENSOR_CORES
    tiles = {t: s for t, s in tiles.items() if t.own_rows >= shape[0] and t.own_rows * t.own_columns <= most}
    return {t._replace(matrix=shape): TENSOR_CORE_GAIN * s for t, s in tiles.items()}


def _in_registers(target: k.Target, type_: k.Type, gathers: bool) -> dict[Tile, float]:
    """Gathering an operand takes many addresses and masks, and they need registers beside the sums."""
    if type_.bits > 32:
        return _LARGE_NUMBERS
    if target.emulated:
        return _EMULATED
    if has_few_registers(target):
        return {t._replace(depth=t.depth // 2) if gathers else t: s for t, s in _IN_FEW_REGISTERS.items()}
    return {t: s for t, s in _IN_REGISTERS.items() if not gathers or 3 * t.own_rows * t.own_columns <= target.registers}


def _fitting(target: k.Target, left: Operand, right: Right) -> dict[Tile, float]:
    type_ = left.buffer.element.type
    room = target.shared_memory - TABLE_BYTES * isinstance(right, Packed)
    if uses_tensor_cores(target, left.buffer.element):
        tiles = _on_tensor_cores(target)
        tiles = {t: s for t, s in tiles.items() if tensor_cores.shared_bytes(t, left, right) <= room}
    else:
        gathers = not all(isinstance(x, Matrix | Packed) and x.width > 1 for x in (left, right))
        tiles = _in_registers(target, type_, gathers)
        tiles = {t: s for t, s in tiles.items() if registers.shared_bytes(t, type_) <= room}
    return {tile: speed for tile, speed in tiles.items() if tile.size(target) <= target.max_invocations}


def deepest(target: k.Target) -> int:
    """The most depth of one split."""
    return k.PASS_STEPS // 2 if target.emulated else 4 * k.PASS_STEPS


def chunk_of(tile: Tile, depth: int, parts: int) -> int:
    """The depth of one split, when there are to be about so many."""
    return ceil_div(ceil_div(max(depth, 1), parts), tile.depth) * tile.depth


def ranking(target: k.Target, left: Operand, right: Right) -> Ranking[Choice]:
    return functools.partial(_ranked, target, tuple(_fitting(target, left, right).items()))


@functools.lru_cache(maxsize=4096)
def _ranked(target: k.Target, fitting: tuple[tuple[Tile, float], ...], sizes: tuple[int, ...]) -> list[Choice]:
    """Each tile with its best number of splits, likeliest first; the unlikely are left out."""
    batch, rows, columns, depth = sizes
    fewest = max(1, ceil_div(depth, deepest(target)))
    choices = []
    for tile, speed in fitting:
        tiles = batch * ceil_div(rows, tile.rows) * ceil_div(columns, tile.columns)
        # Splits that fill the device a whole number of times.
        filling = {max(fewest, waves * target.parallel // tiles) for waves in (0, 1, 2, 3, 4, 6, 8, 16)}
        timed = []
        for wanted in filling:
            chunk = chunk_of(tile, depth, wanted)
            splits = ceil_div(max(depth, 1), chunk)
            each = ceil_div(tiles * splits, target.parallel)
            # A core hides its waits only with a few hundred invocations on it.
            busy = 1.0 if target.emulated else min(1.0, 0.45 + each * tile.size(target) / (450 if tile.matrix else 900))
            time = each * tile.rows * tile.columns * (chunk + _STARTING_DEPTH) / (speed * busy)
            time += (splits > 1) * (_SECOND_LAUNCH + splits * batch * rows * columns * _PARTIAL_SUM)
            timed.append((time, tile, splits))
        choices.append(min(timed))
    choices.sort()
    best = choices[0][0]
    return [
        Choice(tile, splits)
        for time, tile, splits in choices[: _MOST_TRIED if best > _WORTH_TUNING else 1]
        if time < 1.5 * best
    ]
