"""Decides how many invocations share a matrix, and where they keep it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from torch_keel import lang as k
from torch_keel.kernels.general.coordinates import ceil_div, power_of_two
from torch_keel.kernels.linalg.matrices import PANEL, Matrices, count_of
from torch_keel.lang.kernel import Kernel
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View

REGISTER_BYTES = 640  # of a matrix in one invocation: with the temporaries, about as many as any GPU has
_UNROLL_FROM = 256  # matrices; fewer do not repay compiling a kernel for their exact size
_MOST_UNROLLED = 3200  # trips of loops; more code takes seconds to compile, and overflows the instruction cache
_BYTES_A_LANE = 160  # of shared memory; with more, too few invocations fit on a core to hide its latency
_BANKS = 32


@dataclass(frozen=True)
class Seating:
    """How many invocations share a matrix, and where they keep it. It is part of a kernel's identity."""

    home: str  # "registers", "subgroup", "shared" or "buffer"
    lanes: int  # invocations for each matrix
    size: int  # of the workgroup
    rows: int = 0  # there is room for this many
    columns: int = 0

    @property
    def teams(self) -> int:
        return self.size // self.lanes

    @property
    def woven(self) -> int:
        """This many teams' matrices alternate in shared memory, so that their lanes use different banks."""
        return min(self.teams, max(1, _BANKS // self.lanes))


def capacity(target: k.Target, size: int) -> int:
    """Rounds up, so that one kernel serves many sizes."""
    whole = power_of_two(size)
    if target.emulated:
        return max(whole, 16) if size > 4 else 4 * bool(size)
    return whole * 3 // 4 if 8 < size <= whole * 3 // 4 else whole * bool(size)


def in_registers(target: k.Target, a: View, cells: int, trips: int = 0) -> Seating | None:
    if trips > _MOST_UNROLLED:
        return None
    if target.emulated or count_of(a) < _UNROLL_FROM or cells * a.element.size > REGISTER_BYTES:
        return None
    return Seating("registers", 1, target.group_size(max(_BANKS, target.subgroup_size)))


def in_subgroup(target: k.Target, element: k.Element, rows: int, columns: int) -> Seating | None:
    fits = 4 < rows <= target.subgroup_size and columns * element.size <= REGISTER_BYTES // 2
    if target.emulated or not fits or rows * columns * element.size // 4 > _MOST_UNROLLED:
        return None
    return Seating("subgroup", power_of_two(rows), target.group_size(max(64, target.subgroup_size)))


def in_shared(target: k.Target, element: k.Element, rows: int, columns: int, lanes: int) -> Seating | None:
    if lanes > target.group_size(lanes):
        return None
    size = max(lanes, target.group_size(64))
    while size >= max(lanes, target.subgroup_size):
        reductions = 4 * size // target.subgroup_size
        if (size // lanes * rows * (columns | 1) + reductions) * element.size <= target.shared_memory:
            return Seating("shared", lanes, size, rows, columns)
        size //= 2
    return None


def seat(
    plan: Plan, a: View, trips: Callable[[int], int], extra: int = 0, in_place: bool = False, by_rows: bool = False
) -> Seating | None:
    """For matrices like `a` with `extra` columns, if one kernel can do the work. `trips` bounds a lane's loops.

    Say `in_place` if the kernel can work on a panel where it lies, and `by_rows` if there is one for a subgroup.
    """
    target, (rows, columns) = plan.target, a.shape[-2:]
    if seating := in_registers(target, a, rows * (columns + extra), trips(1)):
        return seating
    if by_rows and count_of(a) >= _UNROLL_FROM and (seating := in_subgroup(target, a.element, rows, columns + extra)):
        return seating
    room = capacity(target, rows), capacity(target, columns) + capacity(target, extra)
    most = power_of_two(max(rows, columns))
    if target.emulated:
        lanes = 1 if rows <= 16 else 8
    elif count_of(a) < 4 * target.parallel:
        lanes = most
    else:
        lanes = min(most, power_of_two(room[0] * room[1] * a.element.size // _BYTES_A_LANE))
    lanes = target.group_size(lanes)
    while lanes <= target.group_size(max(most, 128)):
        if trips(lanes) <= k.PASS_STEPS and (seating := in_shared(target, a.element, *room, lanes)):
            return seating
        lanes *= 2
    lanes = target.group_size(128 if target.emulated else min(max(most, 128), 1024))
    if in_place and columns <= PANEL and trips(lanes) <= k.PASS_STEPS:
        return Seating("buffer", lanes, lanes)
    return None


def launch(
    plan: Plan, kernel: Kernel, seating: Seating, trips: int, views: list[View | None], sizes: list[int], *args: object,
    varies: bool = False, **options: bool,
) -> None:  # fmt: skip
    """Runs `kernel(count, *views, *sizes, *args, seating=)` with a team for each matrix.

    In registers the sizes are known while tracing, which unrolls every loop.
    """
    unrolled = seating.home in ("registers", "subgroup")

    def described(view: View) -> Matrices:
        if plan.target.emulated or seating.home == "buffer":
            return Matrices.of(view)
        if seating.home == "subgroup":
            return Matrices.of(view)._replace(width=k.Const(view.width()))
        by_column = view.shape[-1] == 1 or view.strides[-2] < view.strides[-1]
        walk = view.transpose() if by_column else view
        if not (unrolled and walk.is_contiguous):
            return Matrices.of(view)._replace(by_column=by_column)
        width = k.Const(walk.view(count_of(view), view.shape[-2] * view.shape[-1]).width())
        return Matrices.of(view)._replace(by_column=by_column, packed=True, width=width)

    count = count_of(next(view for view in views if view))
    matrices = [view and described(view) for view in views]
    numbers = [k.Const(size) if unrolled else k.Scalar(size, k.i32) for size in sizes]
    arguments = (count, *matrices, *numbers, *args)
    groups = ceil_div(count, seating.teams)
    plan.launch(kernel, groups, seating.size, *arguments, cost=4 * trips, varies=varies, seating=seating, **options)
