import pytest
import torch

from harness import run_planner, same_as_cpu
from torch_keel.bridge.cache import forget_plans
from torch_keel.ops.moving import joins


@pytest.mark.parametrize("count", [2, 9])
def test_shapes_and_strides(count):
    pieces = [torch.randn(3, i % 4, 10)[..., :: 1 + i % 2][..., :5] for i in range(1, count + 1)]
    same_as_cpu(torch.cat, pieces, 1, strides=True)
    same_as_cpu(torch.stack, [torch.randn(4, 3, requires_grad=True) for _ in range(count)], -1)


def test_pieces_of_very_different_sizes_and_alignments():
    same_as_cpu(torch.cat, [torch.randn(n + 1).half()[n % 2 :] for n in (4095, 2047, 3, 8192, 1, 70_000, 4099, 500)])


def test_mixed_dtypes_and_legacy_empty_tensors():
    pieces = [torch.ones(2, 2, dtype=dtype) for dtype in (torch.bool, torch.int64, torch.float16) * 2]
    same_as_cpu(torch.cat, [torch.empty(0), *pieces], 1)
    same_as_cpu(torch.cat, [torch.empty(0), torch.empty(0)], 3)


def test_channels_last_is_kept_only_if_all_have_it():
    x = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    same_as_cpu(lambda x: (torch.cat([x, x], 1), torch.cat([x, x.contiguous()])), x, strides=True)


@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16, torch.float32, torch.complex64])
def test_two_small_tensors_take_one_launch(launches, dtype):
    cache = torch.randint(100, (2, 3, 90, 64)).to(dtype)
    for pieces in [
        lambda x: torch.cat([x, x[:, :, :1]], 2),
        lambda x: torch.cat([x[..., 32:], x[..., :32]], 3),
        lambda x: torch.cat([x[..., 1:4], x.flip(0)[..., 5::2]], 3),
        lambda x: torch.stack([x[0].mT, x[1].mT], 1),
    ]:
        same_as_cpu(pieces, cache, rtol=0, atol=0)
    first, second = cache.to("keel"), cache[:, :, :7].to("keel")
    forget_plans()  # or a template would be traced as well, and counted
    launches.clear()
    torch.cat([first, second], 2)
    assert len(launches) == 1


def test_ten_thousand_tensors_take_few_launches():
    def planner(plan, x):
        result = joins.cat(plan, [x.select(0, i) for i in range(10_000)])
        assert len(plan.steps) <= 4
        return result

    x = torch.arange(80_000).view(10_000, 1, 8)
    assert run_planner(planner, x).equal(x[:, 0])


def test_long_lists_that_differ_in_one_tensor_have_plans_of_their_own():
    x = torch.randn(40, 2, 2)
    for odd in (lambda x: x, lambda x: x.t(), lambda x: x[:1], lambda x: x.int()):
        same_as_cpu(lambda x: torch.cat([odd(each) if i == 17 else each for i, each in enumerate(x)]), x)


def test_errors():
    x = torch.ones(2, 3, device="keel")
    with pytest.raises(RuntimeError, match="Expected size 3 but got size 2 for tensor number 1"):
        torch.cat([x, x[:, :2]])
    with pytest.raises(RuntimeError, match="zero-dimensional"):
        torch.cat([x[0, 0]])
    with pytest.raises(RuntimeError, match="equal size"):
        torch.stack([x, x[:1]])
    with pytest.raises(RuntimeError, match="same device"):
        torch.cat([x] * 40 + [x.cpu()])
