"""The rewrites for a device with only 32 bits, against Python's integers. `--limits words` runs every op on them."""

import itertools
import operator
import random
from fractions import Fraction

import numpy as np
import pytest

from benches import bench
from harness import BASICS
from torch_keel import lang as k
from torch_keel.lang.ir import Binding
from torch_keel.lang.kernel import trace_kernel
from torch_keel.lang.spirv import to_spirv
from torch_keel.lang.target import Lowering

COUNT, GROUP = 2**14, 64


@pytest.fixture(scope="module")
def words():
    with bench(without=BASICS) as made:
        yield made


def viewed(buffer, element):
    buffer._node.detail = Binding(buffer._name, element)
    return k.Buffer(buffer._node)


def operands():
    """Pairs of u64: all the edges with each other, numbers of every length, and quotients that only just hold."""
    rng = random.Random(0)
    powers = [sign * 2**bits for bits in (0, 16, 24, 31, 32, 48, 53, 63) for sign in (1, -1)]
    edges = {(power + step) % 2**64 for power in powers for step in (-1, 0, 1)}
    pairs = list(itertools.product(sorted(edges), repeat=2))

    def number():
        digits = [rng.choice((0, 1, 0x7FFF, 0x8000, 0xFFFE, 0xFFFF, rng.getrandbits(16))) for _ in range(4)]
        whole = rng.choice((rng.getrandbits(64), sum(digit << 16 * i for i, digit in enumerate(digits))))
        return whole >> rng.choice((0, rng.randrange(64)))

    while len(pairs) < COUNT:
        a, b = number(), number()
        pairs += [(a, b), (-a % 2**64, b), ((a - a % (b or 1) - rng.randrange(2)) % 2**64, b)]
    return pairs[:COUNT]


PAIRS = operands()


def computed(words, function, element, pairs=PAIRS, result=None):
    def kernel(out, given):
        i = k.global_id()
        viewed(out, result or element)[i] = function(*viewed(given, element).load(2 * i, 2))

    given = np.array(pairs, np.uint64).view(np.uint32).ravel()
    return words.prepare(kernel, GROUP, given)(len(pairs) // GROUP).words.view((result or element).name)[: len(pairs)]


def signed(x):
    return (x + 2**63) % 2**64 - 2**63


SAME_IN_PYTHON = {
    **{name: getattr(operator, name) for name in "add sub mul and_ or_ xor lt le eq ne".split()},
    "neg": lambda a, _: -a,
    "not": lambda a, _: ~a,
    "abs": lambda a, _: abs(a),
    "shl": lambda a, b: a << (b & 63),
    "shr": lambda a, b: a >> (b & 63),
    "known shifts": lambda a, b: (a << 1) ^ (a >> 31) ^ (b << 32) ^ (b >> 32) ^ (a << 45) ^ (a >> 63),
    "constants": lambda a, b: a * 8 + b * (2**40 + 3) - 2**33,
    "min and max": lambda a, b: k.least(a, b) - 3 * k.greatest(a, b),
}


@pytest.mark.parametrize("element", [k.int64, k.uint64], ids=str)
@pytest.mark.parametrize("name", SAME_IN_PYTHON)
def test_arithmetic_is_exact(words, name, element):
    function, read = SAME_IN_PYTHON[name], signed if element is k.int64 else int
    assert computed(words, function, element).tolist() == [read(function(read(a), read(b)) % 2**64) for a, b in PAIRS]


@pytest.mark.parametrize("divisor", [None, 1, 3, 2**20, 10**12, 2**63 + 5])
def test_division_is_exact(words, divisor):
    pairs = [(a, divisor or b or 1) for a, b in PAIRS]
    for function in (operator.floordiv, operator.mod):
        got = computed(words, lambda a, b: function(a, divisor or b), k.uint64, pairs)
        assert got.tolist() == [function(a, b) for a, b in pairs]


@pytest.mark.parametrize("element", [k.int64, k.uint64], ids=str)
@pytest.mark.parametrize("to", [k.float32, k.float64], ids=str)
def test_conversions_round_once_and_truncate(words, element, to):
    if to is k.float64 and "float64" not in words.target.features:
        pytest.skip("this device has no float64")
    digits, read = 24 if to is k.float32 else 53, signed if element is k.int64 else int
    halfway = [(2**digits + 2 * i + 1) << (62 - digits) for i in range(32)]
    ties = [(number + step, 0) for number in halfway for step in (-1, 0, 1)]
    pairs = [*ties, *PAIRS][:COUNT]

    def nearest(n):
        unit = 2 ** max(0, abs(n).bit_length() - digits)
        return round(Fraction(n, unit)) * unit

    rounded = [nearest(read(a)) for a, _ in pairs]
    assert computed(words, lambda a, _: k.cast(a, to.type), element, pairs, to).tolist() == rounded
    quarters = computed(words, lambda a, _: k.cast(k.cast(a, to.type) * 0.25, element.type), element, pairs)
    assert quarters.tolist() == [int(Fraction(n, 4)) for n in rounded]


def test_variables_arrays_and_widening(words):
    def through_memory(a, b):
        me, held, total = k.local_id(), k.shared(k.i64, 2 * GROUP, 2), k.var(a)
        held.store(2 * me, [a, b])
        k.barrier()
        with k.loop(k.const(2, k.i64)) as i:
            total.value += held[2 * (me ^ 1) + i]
        return total.value + k.cast(k.cast(a, k.i32), k.i64) + k.cast(k.cast(b, k.u32), k.i64)

    wanted = [a + sum(PAIRS[i ^ 1]) + (a + 2**31) % 2**32 - 2**31 + b % 2**32 for i, (a, b) in enumerate(PAIRS)]
    assert computed(words, through_memory, k.int64).tolist() == list(map(signed, wanted))


@pytest.mark.parametrize("element", [k.uint8, k.int16], ids=str)
def test_narrow_stores_leave_their_neighbours_alone(words, element):
    """The elements of a word are written by different workgroups, some by two, and every fifth by none."""

    def scatter(out, given):
        at = (k.local_id() * 64 + k.group_id() % 64) % 4096
        with k.when(at % 5 != 0):
            viewed(out, element)[at] = viewed(given, element)[at + 1] + k.group_id() // 64

    given = np.random.default_rng(0).integers(0, 2**32, 4096, np.uint32)
    got = words.prepare(scatter, GROUP, given)(96).words.view(element.name)[:4096]
    source, is_written = given.view(element.name)[1:4097], np.arange(4096) % 5 != 0
    assert np.isin((got - source)[is_written], (0, 1)).all() and (~got[~is_written] == 0).all()


def test_halves_are_converted_by_hand_as_by_the_hardware(words):
    def widen(out, _):
        out[k.global_id()] = k.bitcast(k.decode([k.cast(k.global_id(), k.u32)], k.float16, 1)[0], k.u32)

    got = words.prepare(widen, GROUP)(2**16 // GROUP).words[: 2**16]
    wanted = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)
    assert ((got == wanted.view(np.uint32)) | (np.isnan(wanted) & np.isnan(got.view(np.float32)))).all()


def test_a_device_with_the_features_pays_nothing(monkeypatch):
    def kernel(x, y, n):
        x[n] = y[n] // 3

    def code():
        target = k.Target(BASICS)
        return to_spirv(
            trace_kernel(kernel, (tuple, k.int8, k.int64, int), {}, 32, target, Lowering()).function, target
        )

    before = code()
    for module in ("narrow", "pairs"):
        monkeypatch.setattr(f"torch_keel.lang.{module}.rewrite", lambda *_: pytest.fail("it was rewritten"))
    assert code() == before
