"""Random bits as a function of a key and an element's number, so that no way of cutting a launch can change them.

The generator is Philox 4x32-10 (Salmon, Moraes, Dror and Shaw, 2011). A key is a u64.
"""

from __future__ import annotations

from torch_keel import lang as k
from torch_keel.lang import Size, Value, Values

_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)


def _words(x: Value) -> tuple[Value, Value]:
    if x.type.bits == 32:
        return k.cast(x, k.u32), k.const(0, k.u32)
    return k.cast(x, k.u32), k.cast(x >> 32, k.u32)


def block(key: Value, counter: Value, draw: Size = 0, stream: Size = 0) -> list[Value]:
    """Four u32. The counter has up to 64 bits and is not negative; `draw` and `stream` have 32."""
    (a, b), c, d = _words(counter), k.cast(draw, k.u32), k.cast(stream, k.u32)
    keys = _words(key)
    for _ in range(10):
        a, b, c, d = (
            k.multiply_high(c, _MULTIPLIERS[1]) ^ b ^ keys[0],
            c * _MULTIPLIERS[1],
            k.multiply_high(a, _MULTIPLIERS[0]) ^ d ^ keys[1],
            a * _MULTIPLIERS[0],
        )
        keys = keys[0] + _KEY_STEPS[0], keys[1] + _KEY_STEPS[1]
    return [a, b, c, d]


def word(key: Value, index: Value, draw: Size = 0) -> Value:
    """Element `index`'s u32. Four neighbours share `block(key, index // 4)`: take that where you want them all."""
    return pick(block(key, index >> 2, draw), index & 3)


def pick(words: Values, place: Value) -> Value:
    a, b, c, d = words
    odd = (place & 1) == 1
    return k.where(place >= 2, k.where(odd, d, c), k.where(odd, b, a))


def uniform(bits: Value) -> Value:
    """An f32 in [0, 1) from a u32, or an f64 from a u64."""
    type_, digits = (k.f32, 24) if bits.type.bits == 32 else (k.f64, 53)
    return k.cast(bits >> (bits.type.bits - digits), type_) * 2.0**-digits
