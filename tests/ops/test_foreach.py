import copy

import pytest
import torch

from harness import same_as_cpu
from torch_keel.plans.plan import Plan

SHAPES = [(3, 4), (), (0,), (9001,), (1,), (5, 2, 3, 3)]


def tensors(dtype=torch.float32):
    made = [torch.rand(shape, dtype=dtype) + 0.5 for shape in SHAPES]
    return [*made, torch.rand(6, 5, dtype=dtype).T, torch.rand(5001, dtype=dtype)[1:], torch.rand(9, dtype=dtype)[::2]]


@pytest.fixture
def launches(monkeypatch):
    seen, launch = [], Plan.launch
    monkeypatch.setattr(Plan, "launch", lambda *args, **options: (seen.append(args[1]), launch(*args, **options)))
    return seen


def test_every_kind_of_argument():
    numbers = [i + 0.5 for i in range(len(tensors()))]

    def run(a, b):
        torch._foreach_add_(a, b, alpha=2)
        torch._foreach_addcdiv_(a, b, a, numbers)
        torch._foreach_mul_(a, b[1])
        torch._foreach_lerp_(a, b, 0.25)
        torch._foreach_maximum_(a, 1.5)
        return torch._foreach_sqrt(a), torch._foreach_div(a, numbers), torch._foreach_pow(2, b)

    same_as_cpu(run, tensors(), tensors(), strides=True)


def test_mixed_dtypes_and_shapes():
    a = [torch.arange(5), torch.arange(7), torch.randn(3).half(), torch.randn(40).half(), torch.randn(2, 3)]
    same_as_cpu(lambda a: (torch._foreach_mul(a, 0.5), torch._foreach_add(a, [x[:1] for x in a])), a)


def test_copy_zero_and_norm():
    same_as_cpu(lambda a, b, c: (torch._foreach_copy_(a, b), torch._foreach_zero_(c)), tensors(), tensors(), tensors())
    same_as_cpu(torch._foreach_copy_, tensors(torch.bfloat16), tensors())
    same_as_cpu(lambda a: (torch._foreach_norm(a), torch._foreach_norm(a, 1)), tensors(), rtol=1e-5, atol=0)
    same_as_cpu(torch._foreach_norm, [x for x in tensors() if x.numel()], float("inf"))


def test_rows_that_depend_on_each_other_run_in_order():
    def run(a, b):
        torch._foreach_add_([a, a, b], [b, b, a])
        torch._foreach_mul_([a[:3000], a[2000:]], 2)

    same_as_cpu(run, torch.randn(5000), torch.randn(5000))


def test_a_list_on_two_devices():
    a = [torch.ones(3).to("keel"), torch.ones(()), torch.ones(2)]
    torch._foreach_add_(a, 1)
    assert [x.tolist() for x in a] == [[2, 2, 2], 2, [2, 2]]


def test_a_long_list_takes_few_launches(launches):
    flat = torch.arange(3 * 5000.0).to("keel")
    torch._foreach_add_(flat.split(3), 1)
    assert len(launches) == 2
    assert torch.equal(flat.cpu(), torch.arange(3 * 5000.0) + 1)


def test_autograd_sees_the_write():
    a = [torch.ones(3).to("keel") for _ in range(2)]
    torch._foreach_neg_(a)
    assert all(x._version > 0 for x in a)


@pytest.mark.parametrize("how", [{}, {"fused": True}], ids=["default", "fused"])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (torch.optim.Adam, {}),
        (torch.optim.Adam, {"amsgrad": True, "maximize": True, "weight_decay": 0.1}),
        (torch.optim.AdamW, {}),
        (torch.optim.SGD, {}),
        (torch.optim.SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
        (torch.optim.Adagrad, {"lr_decay": 0.1}),
    ],
)
def test_optimizers(kind, options, how):
    def train(parameters, gradients):
        optimizer = kind(parameters, lr=0.1, **options, **how)
        for step in range(3):
            for parameter, gradient in zip(parameters, gradients):
                parameter.grad = gradient * (step - 0.5)
            if step == 1:
                parameters[0].grad = None  # so that the step counts differ
            optimizer.step()
        state = copy.deepcopy(optimizer.state_dict()["state"])
        steps = [each.pop("step", torch.zeros(())) for each in state.values()]
        return state, [(step.item(), step.is_cpu or bool(how)) for step in steps]

    same_as_cpu(train, tensors()[:-1], tensors()[:-1])


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD])
def test_a_default_step_is_one_launch(kind, launches):
    parameters = [torch.nn.Parameter(torch.ones(i + 41).to("keel")) for i in range(20)]
    for parameter in parameters:
        parameter.grad = torch.ones(parameter.shape).to("keel")
    optimizer = kind(parameters, lr=0.1)
    optimizer.step()
    assert [kernel.__name__ for kernel in launches if kernel.__name__ != "pointwise"] == ["pointwise_rows"]
    assert all(parameter._version for parameter in parameters)


@pytest.mark.parametrize("fused", [False, True])
def test_gradient_scaling(fused):
    def train(a, b):
        optimizer = torch.optim.Adam([a.requires_grad_(), b.requires_grad_()], lr=0.1, fused=fused)
        scaler, scales = torch.amp.GradScaler(a.device.type, growth_interval=2), []
        for factor in (1, float("inf"), 1, 2, 3):
            optimizer.zero_grad()
            scaler.scale((a * a * factor + b).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
        return a.requires_grad_(False), b.requires_grad_(False), scales

    same_as_cpu(train, torch.randn(9), torch.randn(9))
