import pytest
import torch
import torch.nn.functional as F

from harness import same_as_cpu
from torch_keel.bridge.cache import forget_plans
from torch_keel.kernels.convolution import direct, methods, split, winograd

LOOSE = {"rtol": 1e-4, "atol": 5e-4}


def leaves(*shapes, dtype=torch.float32):
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize(
    ("image", "weight", "options"),
    [
        ((2, 6, 12, 12), (8, 6, 3, 3), {"padding": 1}),
        ((2, 8, 8, 8), (12, 8, 1, 1), {}),
        ((2, 10, 11, 9), (12, 5, 3, 2), {"stride": (2, 3), "padding": (2, 0), "dilation": (1, 2), "groups": 2}),
        ((2, 6, 9, 9), (6, 1, 3, 3), {"padding": 1, "groups": 6}),
        ((2, 3, 40), (2, 3, 11), {"stride": 2, "padding": 3}),
        ((2, 6, 6, 8), (10, 3, 3, 2), {"stride": (3, 2), "groups": 2}),
        ((1, 5, 4, 5, 6), (6, 5, 2, 3, 2), {"padding": 1}),
    ],
)
def test_convolutions_and_their_gradients(image, weight, options):
    convolve = getattr(F, f"conv{len(image) - 2}d")
    same_as_cpu(convolve, *leaves(image, weight, weight[:1]), **options, **LOOSE)


@pytest.mark.parametrize("options", [{"padding": 1}, {"stride": 2, "groups": 2}])
def test_high_precision_keeps_sixteen_bits_and_highest_keeps_all(monkeypatch, options):
    monkeypatch.setattr(split, "pays", lambda *_: True)
    tensors = leaves((2, 12, 7, 7), (10, 12 // options.get("groups", 1), 3, 3), (10,))

    def results(device, dtype):
        x, weight, bias = (each.to(device, dtype) for each in tensors)
        y = F.conv2d(x, weight, bias, **options)
        return [each.cpu() for each in (y, *torch.autograd.grad(y, (x, weight), y.detach()))]

    want, errors = results("cpu", torch.float64), {}
    for precision in ("high", "highest"):
        torch.set_float32_matmul_precision(precision)
        errors[precision] = [(a - b).norm() / b.norm() for a, b in zip(results("keel", torch.float32), want)]
    assert max(errors["highest"]) < 5e-7 < min(errors["high"]) and max(errors["high"]) < 2e-5


def test_transposed():
    options = {"stride": 2, "padding": 1, "output_padding": 1}
    same_as_cpu(F.conv_transpose2d, *leaves((2, 6, 5, 5), (6, 7, 3, 3), (7,)), **options, **LOOSE)


def test_channels_last():
    x, weight = (
        t.contiguous(memory_format=torch.channels_last).requires_grad_()
        for t in (torch.randn(2, 8, 7, 7), torch.randn(12, 8, 3, 3))
    )
    same_as_cpu(F.conv2d, x, weight, padding=1, strides=True, **LOOSE)


@pytest.mark.parametrize(("taken", "made"), [(16, 24), (19, 21)])
def test_halves(taken, made):
    shapes = (2, taken, 8, 8), (made, taken, 3, 3)
    x, weight = (torch.randint(-1, 2, shape).half().requires_grad_() for shape in shapes)
    same_as_cpu(F.conv2d, x, weight, padding=1, rtol=1e-2, atol=0.1)


@pytest.mark.parametrize(("size", "padding", "layout"), [(8, 1, torch.contiguous_format), (9, 0, torch.channels_last)])
def test_winograd(monkeypatch, size, padding, layout):
    monkeypatch.setattr(methods, "_methods", lambda *_: [winograd])
    monkeypatch.setattr(winograd, "_MOST_SCRATCH", 8000)  # two turns, of unequal size
    x = torch.randn(3, 12, size, size).contiguous(memory_format=layout).requires_grad_()
    same_as_cpu(F.conv2d, x, *leaves((10, 12, 3, 3), (10,)), padding=padding, **LOOSE)
    forget_plans()


@pytest.mark.parametrize(
    ("image", "weight", "options", "layout"),
    [
        ((2, 4, 11, 6), (4, 1, 3, 3), {"padding": 1, "groups": 4}, torch.channels_last),
        ((2, 5, 23, 7), (3, 5, 7, 4), {"stride": (2, 1), "padding": (3, 0)}, torch.contiguous_format),
    ],
)
def test_thin_layers_a_few_rows_at_once(monkeypatch, image, weight, options, layout):
    monkeypatch.setattr(direct, "_FILLS_A_CORE", 0)
    x = torch.randn(image).contiguous(memory_format=layout).requires_grad_()
    same_as_cpu(F.conv2d, x, *leaves(weight, weight[:1]), **options, **LOOSE)
    forget_plans()


def test_mixed_dtypes_are_refused():
    with pytest.raises(RuntimeError, match="should be the same"):
        F.conv2d(torch.ones(1, 1, 4, 4, device="keel"), torch.ones(1, 1, 3, 3, device="keel").half())


def test_a_direct_call_of_the_backward_op_is_checked():
    x = torch.ones(2, 2, 2, 2, device="keel")
    with pytest.raises(RuntimeError, match="do not fit"):
        torch.ops.aten.convolution_backward_overrideable(x[None], x, x, [1], [0], [1], False, [0], 1, [True] * 3)
