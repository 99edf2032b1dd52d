"""Between the bits that an element is stored as and the value that a kernel computes with."""

from __future__ import annotations

import math

from torch_keel.lang import types
from torch_keel.lang.scalars import bitcast, cast, copysign, greatest, isnan, least, where
from torch_keel.lang.trace import current, exact
from torch_keel.lang.types import Element, f32, i32, u32, unsigned
from torch_keel.lang.values import Complex, Number, Numbers, Value, Values, const, pure


def _half_value(bits: Value) -> Value:
    """The half in a word's low bits, worked out with integers, for devices whose own conversion loses denormals."""
    size = bits & 0x7FFF
    small = bitcast(cast(cast(size, i32), f32) * 2.0**-24, u32)
    large = (size << 13) + where(size < 0x7C00, const(112 << 23, u32), 224 << 23)
    return bitcast(where(size < 0x400, small, large) | ((bits & 0x8000) << 16), f32)


def _field(word: Value, element: Element, shift: int) -> Value:
    """The narrow element that starts at bit `shift` of a u32."""
    bits = 8 * element.size
    if element is types.float16 and "half_conversion" in current().target.features:
        return pure("unpack_half", f32, word, detail=shift // 16)
    if element is types.float16:
        return _half_value(word >> shift)
    if element is types.bfloat16:
        return bitcast(word & 0xFFFF0000 if shift else word << 16, f32)
    if element in (types.int8, types.int16):
        return cast(word << (32 - bits - shift), i32) >> (32 - bits)
    return cast((word >> shift) & ((1 << bits) - 1), element.type)


def decode(words: Values, element: Element, count: int) -> list[Value]:
    """`count` elements from words, which are u64 for 64-bit numbers and u32 for the rest."""
    if element.part:
        parts = decode(words, element.part, 2 * count)
        return [Complex(*parts[i : i + 2]) for i in range(0, len(parts), 2)]
    if element.size >= 4:
        return [bitcast(word, element.type) for word in words]
    places = (divmod(i * element.size, 4) for i in range(count))
    return [_field(words[word], element, 8 * byte) for word, byte in places]


def _half_bits(x: Value) -> Value:
    """Rounds to nearest even, with integers, for devices that do not promise to."""
    bits = bitcast(x, u32) & 0x7FFFFFFF
    normal = (bits - (112 << 23) + 0xFFF + ((bits >> 13) & 1)) >> 13
    with exact():  # adding one half leaves a small number's bits in the place of a half's denormal
        small = bitcast(abs(x) + 0.5, u32) - 0x3F000000
    result = where(bits < (113 << 23), small, where(bits < (143 << 23), normal, 0x7C00))
    return where(isnan(x), 0x7E00, result) | ((bitcast(x, u32) >> 16) & 0x8000)


def _narrow_bits(x: Value, element: Element) -> Value:
    if element is types.float16:
        return _half_bits(x)
    if element is types.bfloat16:
        bits = bitcast(x, u32)
        return where(isnan(x), 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
    return cast(x, u32) & ((1 << (8 * element.size)) - 1)


def encode(numbers: Numbers, element: Element) -> list[Value]:
    """The words that hold some numbers, which are first converted to the element's type."""
    if element.part:
        pairs = [cast(x, element.type) for x in numbers]
        return encode([part for z in pairs for part in (z.real, z.imag)], element.part)
    values = [cast(x, element.type) for x in numbers]
    if element.size >= 4:
        return [bitcast(x, unsigned(x.type)) for x in values]
    per_word = 4 // element.size
    groups = [values[i : i + per_word] for i in range(0, len(values), per_word)]
    if element is types.float16 and {"float16", "round_even16", "half_conversion"} <= current().target.features:
        return [pure("pack_halves", u32, *(*group, const(0.0, f32))[:2]) for group in groups]
    words = []
    for group in groups:
        word = const(0, u32)
        for i, x in enumerate(group):
            word = word | (_narrow_bits(x, element) << (8 * element.size * i))
        words.append(word)
    return words


def _to_half_precision(x: Value) -> Value:
    """Adds and takes away a number so large that the sum keeps only the digits that a half would.

    Converting to a half and back would not do, since drivers optimise that away.
    """
    exponent = least(greatest(bitcast(x, u32) & 0x7F800000, 113 << 23), 143 << 23)
    shift = bitcast(exponent + (13 << 23), f32)
    with exact():
        size = abs(x) + shift - shift
    return copysign(where(size > 65504, math.inf, size), x)


def rounded(x: Number, element: Element) -> Value:
    """What storing `x` as the element and loading it again would give."""
    if (element.part or element).size >= 4 or element is types.bool8:
        return cast(x, element.type)
    if element is types.float16:
        return _to_half_precision(cast(x, f32))
    return decode(encode([x], element), element, 1)[0]
