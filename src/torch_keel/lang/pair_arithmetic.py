"""Exact arithmetic on 64-bit integers, out of 32-bit operations. It has no loops, so it counts against no bound."""

from __future__ import annotations

from torch_keel.lang.buffers import join
from torch_keel.lang.control import Var, otherwise, when
from torch_keel.lang.scalars import bitcast, cast, greatest, highest_bit, multiply_high, native, where
from torch_keel.lang.trace import exact
from torch_keel.lang.types import Type, f32, f64, i32, u32
from torch_keel.lang.values import Size, Value, const

_WORD = 2.0**32
_DIGIT = 0xFFFF  # long division works in digits of 16 bits


def _is_zero(word: Value) -> bool:
    return word.op == "const" and not word.detail


class Pair:
    """A 64-bit integer as two u32. Its sign matters only to comparisons, right shifts and conversions."""

    __slots__ = ("high", "is_signed", "low")

    def __init__(self, low: Value, high: Value, is_signed: bool = False) -> None:
        self.low, self.high, self.is_signed = low, high, is_signed

    @staticmethod
    def of(number: int, is_signed: bool = False) -> Pair:
        return Pair(const(number, u32), const(number >> 32, u32), is_signed)

    def with_words(self, low: Value, high: Value) -> Pair:
        return Pair(low, high, self.is_signed)

    def joined(self) -> Value:
        return join([self.low, self.high])

    def unless(self, condition: Value, other: Pair) -> Pair:
        return self.with_words(where(condition, other.low, self.low), where(condition, other.high, self.high))

    def is_negative(self) -> Value:
        return cast(self.high, i32) < 0

    def equals(self, other: Pair) -> Value:
        return (self.low == other.low) & (self.high == other.high)

    def __lt__(self, other: Pair) -> Value:
        mine, theirs = (cast(each.high, i32 if self.is_signed else u32) for each in (self, other))
        return (mine < theirs) | ((mine == theirs) & (self.low < other.low))

    def __add__(self, other: Pair) -> Pair:
        low = self.low + other.low
        carry = 0 if _is_zero(self.low) or _is_zero(other.low) else cast(low < self.low, u32)
        return self.with_words(low, self.high + other.high + carry)

    def __sub__(self, other: Pair) -> Pair:
        return self.with_words(self.low - other.low, self.high - other.high - cast(self.low < other.low, u32))

    def __neg__(self) -> Pair:
        return Pair.of(0, self.is_signed) - self

    def __abs__(self) -> Pair:
        return self.unless(self.is_negative(), -self) if self.is_signed else self

    def __mul__(self, other: Pair) -> Pair:
        if (bits := other.power_of_two()) is not None:
            return self << bits
        high = multiply_high(self.low, other.low) + self.low * other.high + self.high * other.low
        return self.with_words(self.low * other.low, high)

    def power_of_two(self) -> int | None:
        """The exponent, if it is a constant of that kind."""
        if self.low.op != "const" or self.high.op != "const":
            return None
        number = self.high.detail << 32 | self.low.detail
        return number.bit_length() - 1 if number.bit_count() == 1 else None

    # A word cannot be shifted by 32, so the bits that cross from one to the other go in two steps.

    def __lshift__(self, count: Size) -> Pair:
        within, is_far = _split(count)
        low = self.low << within
        high = (self.high << within) | (self.low >> 1 >> (31 - within))
        return self.with_words(where(is_far, const(0, u32), low), where(is_far, low, high))

    def __rshift__(self, count: Size) -> Pair:
        within, is_far = _split(count)
        top = cast(self.high, i32 if self.is_signed else u32)
        high, fill = cast(top >> within, u32), cast(top >> 31 if self.is_signed else 0, u32)
        low = (self.low >> within) | (self.high << 1 << (31 - within))
        return self.with_words(where(is_far, high, low), where(is_far, fill, high))


def _split(count: Size) -> tuple[Size, Value | bool]:
    """How far bits move within a word, and whether they also move to the other word."""
    if isinstance(count, Value) and count.op == "const":
        count = int(count.detail)
    return count & 31, (count & 32) != 0


def _digit(rest: Value, following: Value, divisor: Value) -> tuple[Value, Value]:
    """One step of Knuth's long division: a digit of the quotient, and what is left. The divisor's top bit is set."""
    head, tail = divisor >> 16, divisor & _DIGIT
    guess, left = divmod(rest, head)
    for _ in range(2):  # the guess is at most two too large
        is_over = (left <= _DIGIT) & ((guess > _DIGIT) | (guess * tail > ((left << 16) | following)))
        guess, left = where(is_over, (guess - 1, left + head), (guess, left))
    return guess, ((rest << 16) | following) - guess * divisor


def _word_quotient(x: Pair, divisor: Value) -> Value:
    """The divisor's top bit is set, and it is larger than the high word."""
    first, rest = _digit(x.high, x.low >> 16, divisor)
    return (first << 16) | _digit(rest, x.low & _DIGIT, divisor)[0]


def _long_quotient(x: Pair, divisor: Pair) -> Pair:
    """After Warren's "Hacker's Delight". Both cases come to one division of two words by one."""
    is_short = divisor.high == 0
    shift = 31 - highest_bit(where(is_short, divisor.low | 1, divisor.high))
    raised = divisor << shift
    # A divisor of one word: divide the high word, and then the remainder with the low word.
    high, rest = divmod(x.high, greatest(divisor.low, 1))
    dividend = (x >> 1).unless(is_short, Pair(x.low, rest) << shift)
    low = _word_quotient(dividend, where(is_short, raised.low, raised.high) | 2**31)
    # A divisor of two words: its top 32 bits give the quotient or one more. Take one less, and correct that.
    guess = Pair(greatest(low >> (31 - shift), 1) - 1, const(0, u32))
    corrected = Pair(guess.low + cast(~(x - guess * divisor < divisor), u32), guess.high)
    return corrected.unless(is_short, Pair(low, high))


def divide(x: Pair, divisor: Pair) -> Pair:
    """The quotient, taking both as unsigned."""
    x, divisor = Pair(x.low, x.high), Pair(divisor.low, divisor.high)
    if (bits := divisor.power_of_two()) is not None:
        return x >> bits
    words = Var([0, 0], u32)
    with when((x.high | divisor.high) == 0):  # as nearly all sizes and indices are
        words.value = x.low // divisor.low, 0
    with otherwise():
        quotient = _long_quotient(x, divisor)
        words.value = quotient.low, quotient.high
    low, high = words.value
    return Pair(low, high)


def to_float(x: Pair, type_: Type) -> Value:
    """Rounds once, to the nearest."""
    if type_ is f64:  # both halves are exact, so only their sum rounds
        return cast(cast(x.high, i32 if x.is_signed else u32), f64) * _WORD + cast(x.low, f64)
    size = Pair(abs(x).low, abs(x).high)
    # Keep 31 bits, of which the last says whether any of those below was set. That rounds as the whole would.
    top_bit = where(size.high != 0, highest_bit(size.high) + 32, highest_bit(size.low))
    dropped = greatest(top_bit - 30, 0)
    kept = size >> dropped
    digits = cast(kept.low | cast(~(kept << dropped).equals(size), u32), i32)
    result = cast(digits, f32) * bitcast((dropped + 127) << 23, f32)
    return where(x.is_negative(), -result, result) if x.is_signed else result


def from_float(x: Value, is_signed: bool) -> Pair:
    """Rounds towards zero."""
    with exact():
        high = native("floor", abs(x) * (1 / _WORD))
        low = abs(x) - high * _WORD
    size = Pair(cast(low, u32), cast(high, u32), is_signed)
    return size.unless(x < 0, -size)
