"""Users' kernels under torch.compile, torch.library and autocast."""

import pytest
import torch

from compiled import launches, same_as_eager
from torch_keel import language as kl

swish = torch.keel.elementwise(
    lambda x, beta: x * kl.sigmoid(beta * x),
    backward=lambda g, x, beta: g * kl.sigmoid(beta * x) * (1 + beta * x * kl.sigmoid(-beta * x)),
)


@torch.keel.kernel
def shift(out, x, scale, *, by=1):
    (i,) = kl.position()
    with kl.when(i >= by):
        out[i] = x[i - by] * scale


def shifted(x, scale=2.0):
    shift(out := torch.zeros_like(x), x, scale, grid=x.shape)
    return out


@torch.library.custom_op("keel_tests::shifted", mutates_args=(), device_types="keel")
def library_op(x: torch.Tensor) -> torch.Tensor:
    return shifted(x)


library_op.register_fake(lambda x: torch.empty_like(x))
library_op.register_autograd(lambda ctx, grad: library_op(grad.flip(0)).flip(0))


class Shifted(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="keel", cast_inputs=torch.bfloat16)
    def forward(ctx, x):
        return shifted(x)

    @staticmethod
    @torch.amp.custom_bwd(device_type="keel")
    def backward(ctx, grad):
        return shifted(grad.flip(0)).flip(0)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def test_an_elementwise_op_fuses_with_its_neighbours():
    def function(x):
        return swish(x + 1, 1.5).relu()

    compiled = same_as_eager(function, torch.randn(5, 7, requires_grad=True))
    assert len(launches(compiled, torch.randn(5, 7))) == 1


def test_a_kernel_is_captured_with_no_copy():
    def function(x):
        return shifted(shifted(x + 1), 3.0) * 2

    x = torch.randn(9)
    names = launches(same_as_eager(function, x), x)
    assert names.count("shift") == 2 and len(names) <= 6  # two fills, a sum and a product


def test_a_compiled_kernel_changes_inputs_and_views_and_spares_what_is_still_needed():
    def function(x, y):
        kept = x * 3
        earlier = kept.clone()
        shift(kept[2:], y, 2.0, grid=7, by=2)
        shift(x, x, 1.0, grid=9)
        return kept, earlier, x + 1

    same_as_eager(function, torch.randn(9), torch.randn(9))


def test_sizes_and_numbers_may_change():
    def function(x, scale):
        return swish(shifted(x, scale), len(x))

    compiled = torch.compile(function, fullgraph=True)
    for size, scale in (4, 2.0), (5, 3.0), (6, 0.5), (7, 0.25):
        same_as_eager(function, torch.randn(size), scale, compiled=compiled, calls=1)


@pytest.mark.parametrize("op", [library_op, Shifted.apply], ids=["library", "function"])
def test_a_kernel_with_its_gradient_compiles_whole(op):
    def function(x):
        return op(x.sin()) * x

    x = torch.randn(9, requires_grad=True)
    same_as_eager(function, x)
    (got,) = torch.autograd.grad(op(moved := x.to("keel")).sum(), moved)
    assert got.tolist() == [2] * 8 + [0]


def test_autocast():
    torch.library.register_autocast("keel_tests::shifted", "keel", torch.float16)
    x = torch.ones(3, device="keel", requires_grad=True)
    with torch.autocast("keel"):
        results = library_op(x), Shifted.apply(x), swish(x, 1.0)
    assert [each.dtype for each in results] == [torch.float16, torch.bfloat16, torch.float32]
    (results[0].sum() + results[1].sum()).backward()
    assert x.grad.tolist() == [4, 4, 0]


def test_autocast_for_an_op_that_is_defined_by_its_schema():
    torch.library.define("keel_tests::by_schema", "(Tensor x) -> Tensor")
    torch.library.impl("keel_tests::by_schema", "keel", shifted)
    torch.library.register_autocast("keel_tests::by_schema", "keel", torch.float16)
    with torch.autocast("keel"):
        assert torch.ops.keel_tests.by_schema(torch.ones(3, device="keel")).dtype == torch.float16


def test_a_graph_break_leaves_the_kernel_alone():
    def function(x):
        y = swish(x, 2.0)
        torch._dynamo.graph_break()
        return shifted(y)

    same_as_eager(function, torch.randn(6), compiled=torch.compile(function))


def test_a_graph_captures_kernels_and_their_gradients():
    x = torch.zeros(9, device="keel", requires_grad=True)

    def step():
        y = swish(library_op(Shifted.apply(x + 1)), 1.5)
        return y.detach(), *torch.autograd.grad(y.sum(), x)

    graph = torch.keel.Graph()
    with torch.keel.graph(graph):
        results = step()
    for _ in range(6):  # the later ones are replays of recorded commands
        x.data.copy_(torch.randn(9))
        graph.replay()
        torch.testing.assert_close(results, step())
