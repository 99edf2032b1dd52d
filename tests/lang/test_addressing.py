"""The seam for another way to reach memory: a kernel is traced with no addresses, and one pass brings them in."""

import itertools

import pytest

from torch_keel import lang as k
from torch_keel.lang.arguments import flatten
from torch_keel.lang.kernel import record, trace_kernel
from torch_keel.lang.rewriting import rewrite
from torch_keel.lang.spirv import to_spirv
from torch_keel.lang.target import Lowering
from torch_keel.plans.view import View

TARGET = k.Target(frozenset({"int64"}))
WITH_ADDRESSES = {"pushed", "load_at", "store_at", "atomic_at"}
WITH_BUFFERS = {"record", "argument", "size", "table", "buffer", "first_group", "load", "store", "atomic", "fault"}


def nodes_of(block):
    for node in block.nodes:
        yield node
        for inner in node.detail if node.op == "if" else node.detail[:1] if node.op == "loop" else ():
            yield from nodes_of(inner)


def every_access(out, counts, rows, length, scale):
    with k.loop(length) as i:
        out[i] = rows[i][0].get(i, i > 0) * scale
        with k.when(counts.atomic("add", i, 1) < 0):
            k.fault(IndexError, "{}", i)


def source(kernel, *args, lowering):
    return kernel, flatten(args, []), {}, 32, TARGET, lowering


@pytest.mark.parametrize("lowering", [Lowering(*flags) for flags in itertools.product((False, True), repeat=4)])
def test_only_the_pass_makes_addresses(lowering):
    floats, integers = (View(0, element, (8,), (1,)) for element in (k.float32, k.int32))
    given = source(every_access, floats, integers, k.Rows([(floats,)]), 8, 0.5, lowering=lowering)
    before = list(nodes_of(record(*given).function.body))
    assert {node.op for node in before} & (WITH_BUFFERS | WITH_ADDRESSES) == WITH_BUFFERS
    assert k.u64 not in {node.type for node in before}
    named = [(node.op, node.args[0].detail.name) for node in before if node.op in ("load", "store", "atomic")]
    assert named == [("load", (2, 0)), ("store", (0,)), ("atomic", (1,))]

    after = {node.op for node in nodes_of(trace_kernel(*given).function.body)}
    assert after & (WITH_BUFFERS | WITH_ADDRESSES) == WITH_ADDRESSES


def test_a_rewrite_is_as_if_its_rule_had_been_traced():
    def emitted(negate, rules):
        def kernel():
            i = k.cast(k.local_id(), k.f32)
            with k.when(negate(i) < 0):
                k.shared(k.f32, 1)[0] = negate(i + 1) + (0 - i)

        trace = record(*source(kernel, lowering=Lowering()))
        with trace.active():
            rewrite({"record": lambda _: None, "first_group": lambda node: k.const(0, node.type), **rules})
        return to_spirv(trace.function, TARGET)

    assert emitted(lambda x: -x, {"neg": lambda _, x: 0 - x}) == emitted(lambda x: 0 - x, {})
