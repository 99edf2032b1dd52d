"""Quotients, remainders and roots."""

from __future__ import annotations

from torch_keel import lang as k
from torch_keel.lang import Number, Value
from torch_keel.lang.maths import floats
from torch_keel.lang.maths.floats import INF, NAN, bias, cases, digits, isfinite, like, negated_if


def _corrected(estimate: Value, change: Value) -> Value:
    with k.exact():
        return k.where(isfinite(change) & (change != 0), estimate + change, estimate)


def divide(a: Number, b: Number) -> Value:
    """a / b, rounded correctly but for a near tie in about a million. A quotient that can be exact is."""
    a, b = floats.alike(a, b)
    # A huge divisor has no reciprocal, and tiny numbers have no residual.
    lift = 2.0 ** (2 * digits(a))
    huge, tiny = abs(b) > 2.0 ** (bias(b) - 2), k.least(abs(a), abs(b)) < lift * 2.0 ** (2 - bias(a))
    scale = cases(huge, like(a, 0.25), tiny, like(a, lift), 1.0)
    with k.exact():
        a, b = a * scale, b * scale
        quotient = a / b
    return _corrected(quotient, floats.residual(a, quotient, b) / b)


def sqrt(x: Value) -> Value:
    """Rounded as `divide` is."""
    lift = 2.0 ** (2 * digits(x))
    tiny = x < lift * lift * 2.0 ** -bias(x)
    with k.exact():
        lifted = x * k.where(tiny, like(x, lift * lift), 1.0)
        root = k.native("sqrt", lifted)
        root = _corrected(root, floats.residual(lifted, root, root) / (root + root))
        return k.where(x < 0, NAN, root * k.where(tiny, like(x, 1 / lift), 1.0))


def rsqrt(x: Value) -> Value:
    root = k.native("rsqrt", x) if x.type is k.f32 else 1 / k.native("sqrt", x)
    return cases(x < 0, NAN, x == 0, k.copysign(INF, x), x == INF, 0.0, root)


def hypot(a: Value, b: Value) -> Value:
    large, far = k.greatest(abs(a), abs(b)), 2.0 ** (bias(a) * 3 // 4)
    edge = 2.0 ** (bias(a) // 3)
    down, up = k.where(
        large > edge, (like(a, 1 / far), like(a, far)), k.where(large < 1 / edge, (far, 1 / far), (like(a, 1),) * 2)
    )
    with k.exact():
        x, y = a * down, b * down
        return k.where(k.isinf(a) | k.isinf(b), INF, sqrt(k.fma(x, x, y * y)) * up)


def absolute(x: Value) -> Value:
    """A real number, for a complex one too."""
    return hypot(x.real, x.imag) if isinstance(x, k.Complex) else x if x.type is k.boolean else abs(x)


def _divide_integers(a: Value, b: Value) -> tuple[Value, Value]:
    """As C does. A divisor of zero counts as one: the caller reports it."""
    b = k.where(b == 0, 1, b)
    if a.type.kind == "uint":
        return divmod(a, b)
    top, bottom = (k.cast(negated_if(x < 0, x), k.unsigned(x.type)) for x in (a, b))
    quotient = negated_if((a ^ b) < 0, k.cast(top // bottom, a.type))
    return quotient, a - quotient * b


def fmod(a: Value, b: Number) -> Value:
    """The remainder with the sign of a. It is exact: long division, on the floats' digits."""
    b = like(a, b)
    if not a.type.is_float:
        return _divide_integers(a, b)[1]
    places = digits(a) - 1
    top, bottom = floats.normal_bits(a), floats.normal_bits(b)
    left, divisor = (k.cast((bits & ((1 << places) - 1)) | (1 << places), k.u64) for bits in (top, bottom))
    exponent = k.cast(bottom >> places, k.i32)
    rest, gap = k.var(left), k.var(k.greatest(k.cast(top >> places, k.i32) - exponent, 0))
    with k.forever():
        step = k.least(gap.value, 63 - places)
        rest.value = (rest.value << step) % divisor
        gap.value -= step
        k.break_if(gap.value == 0)
    result = floats.scaled(k.cast(k.cast(rest.value, top.type), a.type), exponent - bias(a) - places)
    undefined = ~isfinite(a) | k.isnan(b) | floats.is_zero(b)
    # The sign comes last: LLVM 19 miscompiles a choice between a and its sign's copy, for Mesa's driver on AVX-512.
    return k.where(undefined, NAN, k.copysign(k.where(top < bottom, a, result), a))


def _wraps(rest: Value, b: Number) -> Value:
    return (rest != 0) & ((rest < 0) != (b < 0))


def remainder(a: Value, b: Number) -> Value:
    """The remainder with the sign of b, as Python's."""
    rest = fmod(a, b)
    return k.where(_wraps(rest, b), rest + b, rest)


def trunc_divide(a: Value, b: Number) -> Value:
    return k.native("trunc", divide(a, b)) if a.type.is_float else _divide_integers(a, like(a, b))[0]


def floor_divide(a: Value, b: Number) -> Value:
    """As Python's: the quotient that goes with `remainder`."""
    b = like(a, b)
    rest = fmod(a, b)
    borrow = like(a, _wraps(rest, b))
    if not a.type.is_float:
        return trunc_divide(a, b) - borrow
    quotient = divide(a - rest, b) - borrow
    whole = floats.floor(quotient)
    whole += like(a, quotient - whole > 0.5)
    zero = negated_if(k.signbit(a) != k.signbit(b), like(a, 0))
    return cases(b == 0, a * k.copysign(INF, b), quotient == 0, zero, whole)
