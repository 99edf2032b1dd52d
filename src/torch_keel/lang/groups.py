"""What invocations do together: shuffles, reductions across a workgroup, and cooperative matrices."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from torch_keel.lang import types
from torch_keel.lang.arrays import Array, shared
from torch_keel.lang.control import barrier, group_size, local_id, when
from torch_keel.lang.scalars import bitcast, cast, fma
from torch_keel.lang.target import KernelError
from torch_keel.lang.trace import current
from torch_keel.lang.types import bf16, f16, f32, u32, u64
from torch_keel.lang.values import Complex, Size, Value, Values, const, emit, pure

LEFT, RIGHT, SUM = 0, 1, 2  # a matrix's role in a product
_PARTS = {types.float16: f16, types.bfloat16: bf16, types.float32: f32}
State = tuple[Value, ...]  # what a reduction carries


def subgroup_size() -> int:
    """Subgroups are runs of this many `local_id`s. It is 1 where there are no subgroup operations."""
    target = current().target
    fits = group_size() % target.subgroup_size == 0 and group_size() <= target.max_invocations
    return target.subgroup_size if fits else 1


def _exchange(op: str, x: Value, lane: Size) -> Value:
    if subgroup_size() == 1:
        return x
    current().function.uses_subgroups = True
    if isinstance(x, Complex):
        return Complex(_exchange(op, x.real, lane), _exchange(op, x.imag, lane))
    if x.type is types.boolean:
        return _exchange(op, cast(x, u32), lane) != 0
    if x.type.bits == 64:  # some drivers shuffle 32 bits alone
        bits = bitcast(x, u64)
        low, high = (cast(_exchange(op, cast(half, u32), lane), u64) for half in (bits, bits >> 32))
        return bitcast(low | (high << 32), x.type)
    return emit(op, x.type, x, cast(lane, u32))


def shuffle(x: Value, lane: Size) -> Value:
    """The `x` of another lane of the subgroup. All its lanes must take part."""
    return _exchange("shuffle", x, lane)


def shuffle_xor(x: Value, mask: Size) -> Value:
    """`shuffle` from the lane whose number differs from this one's in the bits of the mask."""
    return _exchange("shuffle_xor", x, mask)


def group_reduce(
    state: Values, combine: Callable[[State, State], Iterable[Value]], width: int, stride: int = 1
) -> State:
    """Combines tuples across teams of `width` invocations, `stride` apart, and gives the result to each.

    Both are powers of two; the whole workgroup must call it. `combine` must not care about order.
    """
    state, distance, end = tuple(state), stride, width * stride
    while distance < min(end, subgroup_size()):
        state = tuple(combine(state, tuple(shuffle_xor(x, distance) for x in state)))
        distance *= 2
    if distance >= end:
        return state
    # Each run of `distance` invocations now holds `stride` partial results.
    me, runs = local_id(), end // distance
    arrays = [shared(x.type, group_size() // distance * stride) for x in state]
    slot = me // distance * stride + me % stride
    first = me // end * runs * stride + me % stride
    if current().loop_depth:
        barrier()  # the last iteration may still be reading

    def write(values: Iterable[Value]) -> None:
        for array, x in zip(arrays, values, strict=True):
            array[slot] = x

    def read(at: Value) -> State:
        return tuple(array[at] for array in arrays)

    leader = me % distance < stride
    with when(leader):
        write(state)
    barrier()
    while runs > 8:
        runs //= 2
        with when(leader & (me % end // distance < runs)):
            write(combine(read(slot), read(slot + runs * stride)))
        barrier()
    partial = [read(first + run * stride) for run in range(runs)]
    while len(partial) > 1:
        partial = [tuple(combine(a, b)) for a, b in zip(partial[::2], partial[1::2], strict=True)]
    return partial[0]


def group_sum(x: Value, width: int | None = None) -> Value:
    return group_reduce((x,), lambda a, b: (a[0] + b[0],), width or group_size())[0]


def _matrix_type(role: int, shape: tuple[int, int, int], part: types.Type) -> types.Type:
    trace = current()
    if shape not in trace.target.matrix_shapes:
        raise KernelError(f"this device has no {shape} matrices")
    trace.function.uses_subgroups = trace.function.uses_matrices = True
    m, n, k = shape
    rows, columns = [(m, k), (k, n), (m, n)][role]
    return types.matrix(part, rows, columns, role)


def zero_matrix(shape: tuple[int, int, int]) -> Value:
    """A subgroup's float32 sum, for one of the target's matrix shapes."""
    return pure("construct", _matrix_type(SUM, shape, f32), const(0.0, f32))


def elements_of(sums: Value, count: int) -> list[Value]:
    """This lane's share of a matrix of sums, in the order of the target's `matrix_layout`."""
    return [pure("extract", f32, sums, detail=i) for i in range(count)]


def matrix_of(role: int, shape: tuple[int, int, int], element: types.Element, elements: Values) -> Value:
    """The reverse of `elements_of`, for sums or for a left operand."""
    values = [_nearest_bfloat16(x) if element is types.bfloat16 else cast(x, f32) for x in elements]
    return pure("matrix_of", _matrix_type(role, shape, _PARTS[element]), *values)


def _nearest_bfloat16(x: Value) -> Value:
    """A driver's own conversion may cut the low bits off. Half of the last place is added as a float, to keep NaN."""
    raised = fma(bitcast(bitcast(x, u32) & 0xFF800000, f32), 2.0**-8, x)
    return bitcast(bitcast(raised, u32) & 0xFFFF0000, f32)


def _items(array: Array, start: Size, stride: int) -> tuple[Value, Value]:
    return cast(start, u32) // array.width, const(stride // array.width, u32)


def load_matrix(
    role: int,
    shape: tuple[int, int, int],
    element: types.Element,
    array: Array,
    start: Size,
    stride: int,
    by_column: bool,
) -> Value:
    """Operands are pairs of halves in a shared array of u32. `start` and `stride` count the array's values."""
    type_ = _matrix_type(role, shape, _PARTS[element])
    return emit("load_matrix", type_, *_items(array, start, stride), detail=(array.declared, by_column))


def load_sums(shape: tuple[int, int, int], array: Array, start: Size, stride: int) -> Value:
    """The reverse of `store_matrix`."""
    return emit("load_matrix", _matrix_type(SUM, shape, f32), *_items(array, start, stride), detail=(array.declared, 0))


def store_matrix(matrix: Value, array: Array, start: Size, stride: int, by_column: bool = False) -> None:
    emit("store_matrix", None, matrix, *_items(array, start, stride), detail=(array.declared, by_column))


def multiply_matrices(left: Value, right: Value, total: Value) -> Value:
    return emit("multiply_matrices", total.type, left, right, total)


def scale_matrix(sums: Value, factors: Value) -> Value:
    """Element by element."""
    return emit("scale_matrix", sums.type, sums, factors)


def subgroup_barrier() -> None:
    """The subgroup meets here, and sees its writes to shared memory."""
    if subgroup_size() > 1:
        current().function.uses_subgroups = True
        emit("barrier", None, detail="subgroup")
