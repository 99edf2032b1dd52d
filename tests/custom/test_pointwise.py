"""An elementwise function as an op."""

import copy

import pytest
import torch

from harness import same_as_cpu
from torch_keel import language as kl


def formula(x, y):
    return x * y + x


def derivatives(grad, x, y):
    return grad * (y + 1), grad * x


op = torch.keel.elementwise(formula, backward=derivatives)


def either(x, y):
    return (op if any(getattr(each, "is_keel", False) for each in (x, y)) else formula)(x, y)


def test_it_broadcasts_and_takes_any_strides():
    same_as_cpu(either, torch.randn(4, 1, 6)[..., ::2], torch.randn(3, 5).t())
    same_as_cpu(either, torch.randn(4, 5).t(), 2.5, strides=True)
    same_as_cpu(either, torch.randn(0, 3), torch.randn(3))
    for _ in range(2):  # a first call takes another path
        same_as_cpu(either, torch.randn(4, dtype=torch.complex64).conj(), torch.randn(4))
    with pytest.raises(RuntimeError, match="size"):
        op(torch.ones(2, device="keel"), torch.ones(3, device="keel"))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (torch.int32, 2.5),
        (torch.uint8, 3),
        (torch.int64, torch.tensor([3], dtype=torch.int8)),
        (torch.float16, torch.tensor(0.5)),
        (torch.float16, torch.tensor([0.5], dtype=torch.bfloat16)),
        (torch.float32, torch.tensor([True])),
        (torch.float32, 2j),
    ],
    ids=str,
)
def test_it_promotes_as_pytorch_does(first, second):
    same_as_cpu(either, torch.arange(100).to(first), second)


def test_a_cpu_tensor_with_no_axes_is_a_number():
    assert op(torch.ones(2, device="keel"), torch.tensor(3.0)).tolist() == [4, 4]
    for args in (torch.ones(2), 1.0), (torch.ones(2, device="keel"), torch.ones(2)), (torch.tensor(1.0),) * 2, (1, 2):
        with pytest.raises(RuntimeError, match=r"\.to\("):
            op(*args)


def test_gradients_are_summed_over_what_was_broadcast():
    same_as_cpu(either, torch.randn(4, 3, requires_grad=True), torch.randn(3, requires_grad=True))
    same_as_cpu(either, torch.randn(4, 3, requires_grad=True), 2)
    same_as_cpu(either, torch.arange(3), torch.randn((), requires_grad=True))


def test_a_gradient_with_no_backward_raises():
    x = torch.ones(3, device="keel", requires_grad=True)
    plain = torch.keel.elementwise(formula)
    with torch.no_grad():
        assert plain(x, x).tolist() == [2] * 3
    with pytest.raises(RuntimeError, match="needs a gradient.*`backward`"):
        plain(x, x)
    with pytest.raises(RuntimeError, match="one for each argument"):
        torch.keel.elementwise(formula, backward=lambda grad, x, y: grad)(x, x).sum().backward()
    with pytest.raises(RuntimeError, match="needs a gradient"):
        torch.autograd.grad(op(x, x).sum(), x, create_graph=True)
    assert torch.keel.elementwise(lambda x: x > 0)(x).tolist() == [True] * 3


def test_a_backward_may_have_a_backward():
    slope = torch.keel.elementwise(lambda g, x: 3 * g * x**2, backward=lambda h, g, x: (3 * h * x**2, 6 * h * g * x))
    x = torch.tensor([2.0], device="keel", requires_grad=True)
    (first,) = torch.autograd.grad(torch.keel.elementwise(lambda x: x**3, backward=slope)(x), x, create_graph=True)
    assert (first.item(), torch.autograd.grad(first, x)[0].item()) == (12, 12)


def test_several_results_with_a_branch():
    @torch.keel.elementwise
    def split(x):
        size = kl.var(x)
        with kl.when(x < 0):
            size.value = -x
        return size.value, x < 0

    size, sign = split(torch.tensor([-2.0, 3.0], dtype=torch.float16, device="keel"))
    assert (size.dtype, size.tolist(), sign.tolist()) == (torch.float16, [2, 3], [True, False])


@torch.keel.elementwise
def twice(x):
    return op(x, 1)


def test_a_module_that_holds_one_can_be_copied():
    module = torch.nn.Identity()
    module.activation = twice
    assert twice(torch.ones(1, device="keel")).item() == 2
    assert copy.deepcopy(module).activation is twice and twice.__reduce__() == "twice"
