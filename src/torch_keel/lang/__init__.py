"""The kernel language. Internal. Kernels import it as `from torch_keel import lang as k`.

A kernel is a plain function that `Plan.launch` traces. Its positional arguments arrive as `arguments` describes;
its keyword arguments are part of its identity.
"""

from torch_keel.lang.arguments import Const, Divider, Divisor, Late, QuickDivisor, Rows, Scalar, Static, size_of
from torch_keel.lang.arrays import Array, private, shared
from torch_keel.lang.buffers import Buffer
from torch_keel.lang.control import (
    Var,
    barrier,
    break_if,
    buffer_barrier,
    fault,
    forever,
    global_id,
    group_id,
    group_size,
    local_id,
    loop,
    otherwise,
    var,
    when,
)
from torch_keel.lang.encoding import decode, encode, rounded
from torch_keel.lang.groups import (
    LEFT,
    RIGHT,
    SUM,
    State,
    elements_of,
    group_reduce,
    group_sum,
    load_matrix,
    load_sums,
    matrix_of,
    multiply_matrices,
    scale_matrix,
    shuffle,
    shuffle_xor,
    store_matrix,
    subgroup_barrier,
    subgroup_size,
    zero_matrix,
)
from torch_keel.lang.scalars import (
    bitcast,
    cast,
    conj,
    copysign,
    count_bits,
    fma,
    greatest,
    highest_bit,
    isinf,
    isnan,
    least,
    maximum,
    minimum,
    multiply_high,
    native,
    signbit,
    where,
)
from torch_keel.lang.symbols import divides, note, pinned, preference, preferred, through, widest
from torch_keel.lang.target import PASS_STEPS, KernelError, Target, UnsupportedError
from torch_keel.lang.trace import exact, index_type
from torch_keel.lang.trace import target as current_target
from torch_keel.lang.types import (
    ELEMENTS,
    Element,
    Type,
    bfloat16,
    bool8,
    boolean,
    c64,
    c128,
    complex32,
    complex64,
    complex128,
    f32,
    f64,
    float16,
    float32,
    float64,
    holder,
    i32,
    i64,
    int8,
    int16,
    int32,
    int64,
    signed,
    u32,
    u64,
    uint8,
    uint16,
    uint32,
    uint64,
    unsigned,
)
from torch_keel.lang.unpacking import TracedRows, as_int, passed
from torch_keel.lang.values import Complex, Condition, Number, Numbers, Size, Sizes, Value, Values, const

__all__ = [
    "Array", "Buffer", "Complex", "Condition", "Const", "Divider", "Divisor", "ELEMENTS", "Element", "KernelError",
    "LEFT", "Late", "Number", "Numbers", "PASS_STEPS", "QuickDivisor", "RIGHT", "Rows", "Scalar", "Size", "Sizes",
    "State", "Static", "Target", "TracedRows", "Type", "UnsupportedError", "Value", "Values", "Var", "as_int",
    "barrier", "bfloat16", "bitcast", "bool8", "boolean", "break_if", "buffer_barrier", "c128", "c64", "cast",
    "complex128", "complex32", "complex64", "conj", "const", "copysign", "count_bits", "current_target", "decode",
    "encode", "exact", "f32", "f64", "fault", "float16", "float32", "float64", "fma", "forever", "global_id",
    "greatest", "group_id", "group_reduce", "group_size", "group_sum", "highest_bit", "holder", "i32", "i64",
    "index_type", "int16", "int32", "int64", "int8", "isinf", "isnan", "least", "load_matrix", "load_sums", "local_id",
    "loop", "maximum", "minimum", "multiply_high", "multiply_matrices", "native", "otherwise", "passed", "private",
    "rounded", "scale_matrix", "shared", "shuffle", "shuffle_xor", "signbit", "signed", "size_of", "store_matrix",
    "subgroup_barrier", "subgroup_size", "u32", "u64", "uint16", "uint32", "uint64", "uint8", "unsigned", "var", "when",
    "where", "zero_matrix", "SUM", "elements_of", "matrix_of",
    "divides", "note", "pinned", "preference", "preferred", "through", "widest",
]  # fmt: skip
