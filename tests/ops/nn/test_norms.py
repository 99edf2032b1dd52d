import pytest
import torch
import torch.nn.functional as F

from harness import same_as_cpu

LOOSE = {"rtol": 2e-4, "atol": 2e-4}


def leaves(*shapes):
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize(
    ("shape", "training"), [((4, 3, 8, 8), True), ((3, 2, 70, 70), True), ((50, 6), True), ((4, 3, 5), False)]
)
def test_batch_norm(shape, training):
    running = torch.randn(shape[1]), torch.rand(shape[1]) + 0.5
    x, weight, bias = leaves(shape, shape[1:2], shape[1:2])
    same_as_cpu(F.batch_norm, x, *running, weight, bias, training=training, rtol=1e-3, atol=1e-3)


def test_variance_survives_a_large_mean():
    x = torch.randn(4, 20_000) + 1e4
    got = F.layer_norm(x.to("keel"), (20_000,)).cpu()
    torch.testing.assert_close(got.double(), F.layer_norm(x.double(), (20_000,)), rtol=0, atol=5e-3)


@pytest.mark.parametrize("length", [3, 96, 9001])
def test_layer_norm(length):
    x, weight, bias = leaves((5, 3, length), (length,), (length,))
    same_as_cpu(F.layer_norm, x, (length,), weight, bias, **LOOSE)


def test_group_and_rms_norm():
    x, weight, bias = leaves((3, 6, 5, 5), (6,), (6,))
    same_as_cpu(F.group_norm, x, 2, weight, bias, **LOOSE)
    same_as_cpu(F.rms_norm, x, (5,), *leaves((5,)), **LOOSE)


@pytest.mark.parametrize(("shape", "dim"), [((9, 10), 1), ((3, 9001), -1), ((40, 7), 0), ((), 0)])
@pytest.mark.parametrize("function", [torch.softmax, torch.log_softmax])
def test_softmax(function, shape, dim):
    same_as_cpu(function, *leaves(shape), dim, **LOOSE)


def test_softmax_of_special_values():
    x = torch.tensor([[0, -torch.inf, 1e30], [-torch.inf] * 3, [torch.nan, 0, 1], [torch.inf, 0, 1]])
    same_as_cpu(lambda x: (x.softmax(1), torch.ops.aten._safe_softmax(x, 1)), x)


def test_safe_softmax_tells_a_nan_from_a_masked_row():
    inf, nan = float("inf"), float("nan")
    same_as_cpu(torch.ops.aten._safe_softmax, torch.tensor([[nan, -inf], [-inf, nan], [-inf, -inf], [0, -inf]]), 1)
