"""A quick check of each feature whose worth depends on the driver. Each says what is wrong, or gives None."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable

import numpy as np

from torch_keel import lang as k
from torch_keel.lang import Buffer
from torch_keel.runtime.trust.bench import Bench

_SUBGROUPS = 2  # in a workgroup
_SPINS = 4096
_LONG = 0.1  # seconds: far more than it takes to submit work and to learn that it has ended
_LONG_TRIES = 3


def _differences(got: np.ndarray, wanted: np.ndarray) -> str | None:
    wrong = np.count_nonzero(got[: wanted.size] != wanted.ravel())
    return f"{wrong} of {wanted.size} results are wrong" if wrong else None


def convert_halves(out: Buffer, halves: Buffer) -> None:
    i = k.global_id()
    x = k.decode([halves[i]], k.float16, 1)[0]
    out[2 * i] = k.bitcast(x, k.u32)
    out[2 * i + 1] = k.encode([k.bitcast(halves[i + k.group_size()], k.f32)], k.float16)[0]


def check_halves(bench: Bench) -> str | None:
    """Denormal halves, and the other edges, go to float32 and back."""
    sizes = np.array([*range(1, 0x400, 18), 0, 0x3FF, 0x400, 0x3C00, 0x3C01, 0x7BFF, 0x7C00], np.uint16)
    halves = np.concatenate([sizes, sizes | 0x8000])
    singles = halves.view(np.float16).astype(np.float32).view(np.uint32)
    got = bench.prepare(convert_halves, len(halves), [*halves, *singles])(1).words
    return _differences(got, np.stack([singles, halves], 1))


def exchange(out: Buffer, _: Buffer) -> None:
    me, lanes = k.local_id(), k.subgroup_size()
    held = k.shared(k.i32, k.group_size())
    held[me] = me
    k.subgroup_barrier()
    found = k.shuffle(me, (me + 1) % lanes), k.shuffle_xor(me, lanes // 2), held[me ^ (lanes - 1)], k.group_sum(me)
    out.store(4 * me, found)


def check_subgroups(bench: Bench) -> str | None:
    """They are full, have the size that was promised, and exchange what they should."""
    lanes = bench.target.subgroup_size
    me = np.arange(bench.target.group_size(_SUBGROUPS * lanes))
    wanted = [me - me % lanes + (me + 1) % lanes, me ^ lanes // 2, me ^ (lanes - 1), np.full_like(me, me.sum())]
    return _differences(bench.prepare(exchange, len(me))(1).words, np.stack(wanted, 1))


def multiply(out: Buffer, operands: Buffer, *, element: k.Element, side: int) -> None:
    """Each subgroup has a square of halves, and multiplies two of its tiles, read by rows and by columns."""
    shape, me = k.current_target().matrix_shapes[0], k.local_id()
    line, size = side // 2, shape[0] * shape[1]
    halves, sums = k.shared(k.u32, _SUBGROUPS * side * line, 4), k.shared(k.f32, _SUBGROUPS * size, 4)
    with k.loop(me, halves.length, k.group_size()) as i:
        halves[i] = operands[i]
    k.barrier()
    subgroup, total = me // k.subgroup_size(), k.zero_matrix(shape)
    first = subgroup * (side * line)
    middle = first + side // 2 * line + line // 2
    for left_by_column, right_by_column in itertools.product((False, True), repeat=2):
        left = k.load_matrix(k.LEFT, shape, element, halves, first, line, left_by_column)
        right = k.load_matrix(k.RIGHT, shape, element, halves, middle, line, right_by_column)
        total = k.multiply_matrices(left, right, total)
    k.store_matrix(total, sums, subgroup * size, shape[1])
    k.barrier()
    with k.loop(me, sums.length, k.group_size()) as i:
        out[i] = k.bitcast(sums[i], k.u32)


def _as_words(numbers: np.ndarray, element: k.Element) -> list[int]:
    halves = numbers.astype(np.float16) if element is k.float16 else (numbers.view(np.uint32) >> 16).astype(np.uint16)
    return halves.view(np.uint32).ravel().tolist()


def check_matrices(bench: Bench, element: k.Element) -> str | None:
    """Products of small integers, which are exact."""
    rows, columns, depth = bench.target.matrix_shapes[0]
    middle = max(rows, columns, depth, 8)
    numbers = np.random.default_rng(0).integers(-8, 9, (_SUBGROUPS, 2 * middle, 2 * middle)).astype(np.float32)
    size, given = _SUBGROUPS * bench.target.subgroup_size, _as_words(numbers, element)
    got = bench.prepare(multiply, size, given, element=element, side=2 * middle)(1).words
    both_ways = numbers + numbers.swapaxes(1, 2)
    left, right = both_ways[:, :rows, :depth], both_ways[:, middle : middle + depth, middle : middle + columns]
    return _differences(got.view(np.float32), left @ right)


def multiply_in_place(out: Buffer, given: Buffer, *, element: k.Element, counts: tuple[int, int]) -> None:
    """Lanes bring their elements of a left operand and of the sums, and take away those of the result."""
    shape, me, (lefts, sums) = k.current_target().matrix_shapes[0], k.local_id(), counts
    halves = k.shared(k.u32, shape[2] * shape[1] // 2, 4)
    with k.loop(me, halves.length, k.group_size()) as i:
        halves[i] = given[i]
    k.barrier()
    mine = [k.bitcast(given[halves.length + me * (lefts + sums) + i], k.f32) for i in range(lefts + sums)]
    left, total = k.matrix_of(k.LEFT, shape, element, mine[:lefts]), k.matrix_of(k.SUM, shape, k.float32, mine[lefts:])
    right = k.load_matrix(k.RIGHT, shape, element, halves, 0, shape[1] // 2, False)
    for j, x in enumerate(k.elements_of(k.multiply_matrices(left, right, total), sums)):
        out[me * sums + j] = k.bitcast(x, k.u32)


def check_elements(bench: Bench) -> str | None:
    """Lanes hold the elements that the table of drivers says."""
    target, random = bench.target, np.random.default_rng(0)
    (rows, columns, depth), lanes, layout = target.matrix_shapes[0], target.subgroup_size, target.matrix_layout
    assert layout

    def by_lane(matrix: np.ndarray) -> np.ndarray:
        down, seat = np.divmod(np.arange(lanes), layout.across)
        places = layout.places(len(matrix), len(matrix[0]), lanes)
        return np.stack([matrix[down + top, seat * layout.run + left] for top, left in places], 1)

    shapes = (rows, depth), (depth, columns), (rows, columns)
    left, right, total = (random.integers(-8, 9, shape).astype(np.float32) for shape in shapes)
    lefts, sums = by_lane(left), by_lane(total)
    for element in (k.float16, k.bfloat16)[: 1 + ("bfloat16_matrices" in target.features)]:
        given = [*_as_words(right, element), *np.hstack([lefts, sums]).view(np.uint32).ravel()]
        run = bench.prepare(multiply_in_place, lanes, given, element=element, counts=(len(lefts[0]), len(sums[0])))
        if problem := _differences(run(1).words.view(np.float32), by_lane(left @ right + total)):
            return problem
    return None


def spin(out: Buffer, seeds: Buffer) -> None:
    x = k.var(seeds[k.local_id()])
    with k.loop(_SPINS):
        x.value = (x.value ^ (x.value >> 15)) * 0x2C1B3C6D + 1
    out[k.local_id()] = x.value


def check_clock(bench: Bench) -> str | None:
    """It agrees with the host's about a launch, which is made longer until it dwarfs the cost of waiting for it."""
    run, groups, tries = bench.prepare(spin, 64, range(64)), bench.target.parallel, 0
    run(1)  # some drivers compile now
    while tries < _LONG_TRIES and groups < 2**24:
        _, gpu, host = run(groups)
        if host / 8 <= gpu <= 1.5 * host:
            return None
        tries, groups = (tries + 1, groups) if host > _LONG else (tries, 2 * groups)
    return f"a launch of {1e3 * host:.0f} ms was timed as {1e3 * gpu:.3g} ms"


# By feature. One that others need comes before them.
CHECKS: dict[str, Callable[[Bench], str | None]] = {
    "half_conversion": check_halves,
    "subgroups": check_subgroups,
    "matrices": functools.partial(check_matrices, element=k.float16),
    "bfloat16_matrices": functools.partial(check_matrices, element=k.bfloat16),
    "matrix_elements": check_elements,
    "timestamps": check_clock,
}
