"""Forms of ops that have no kernel under their own name."""

import pytest
import torch
import torch.nn.functional as F

from harness import outcome_on_both, same_as_cpu
from torch_keel.bridge import derived


def test_out_is_resized_with_a_warning_unless_it_is_empty():
    same_as_cpu(lambda x, out: torch.cumsum(x, 1, out=out), torch.randn(3, 4), torch.empty(0))
    x = torch.ones(3, 4, device="keel")
    with pytest.warns(UserWarning, match="was resized"):
        assert torch.cumsum(x, 1, out=x.new_ones(2)).shape == (3, 4)


def test_out_keeps_its_layout():
    out = torch.zeros(2, 6)[:, ::2].t()
    same_as_cpu(lambda x, out: torch.amax(x[None], 0, out=out), torch.randn(3, 2), out)


def test_several_outs():
    outs = (torch.empty(0), torch.empty(0, dtype=torch.int64))
    same_as_cpu(lambda x, outs: torch.sort(x, out=outs), torch.randn(3, 5), outs)


def test_a_sum_is_taken_in_the_dtype_of_out():
    def total(device):
        return torch.sum(torch.full((4,), 1.5, device=device), 0, out=torch.empty((), dtype=torch.int32, device=device))

    assert outcome_on_both(total) == 4


def test_a_factory_takes_its_dtype_from_out():
    assert outcome_on_both(lambda device: torch.eye(2, out=torch.empty(0, dtype=torch.int8, device=device))) == [
        [1, 0],
        [0, 1],
    ]


@pytest.mark.parametrize("dtype", [torch.float16, torch.int64])
@pytest.mark.parametrize("op", [torch.neg, torch.square, lambda x, out: torch.take(x, x.long(), out=out)])
def test_out_of_another_dtype_is_converted_or_refused_as_on_the_cpu(op, dtype):
    outcome_on_both(lambda device: op(torch.ones(3, device=device), out=torch.empty(3, dtype=dtype, device=device)))


def test_writing_over_an_input_is_refused_as_on_the_cpu():
    def gather(device):
        x = torch.ones(3, device=device)
        return torch.gather(x, 0, x.long(), out=x)

    def shift(device):
        x = torch.ones(4, device=device)
        return torch.neg(x[1:], out=x[:-1])

    assert outcome_on_both(gather) is outcome_on_both(shift) is RuntimeError


def test_out_on_another_device_is_refused_and_left_alone():
    out = torch.zeros(3)
    with pytest.raises(RuntimeError, match="device"):
        torch.cumsum(torch.ones(3, device="keel"), 0, out=out)
    assert not out.any()


def test_a_decomposition_never_returns_its_input():
    x = torch.ones(1, 1, 2, 2, device="keel")
    assert derived._decomposed(torch.ops.aten.pixel_shuffle.default, lambda x: x)(x).data_ptr() != x.data_ptr()


def test_a_decomposition_that_needs_its_own_op_falls_back():
    endless = derived._decomposed(torch.ops.aten.neg.default, lambda x: endless(x))
    with pytest.raises(NotImplementedError, match="aten::neg.*fallback"):
        endless(torch.ones(2, device="keel"))


@pytest.mark.parametrize("dim", [0, 2])
def test_weight_norm(dim):
    direction = torch.randn(3, 4, 5, requires_grad=True)
    length = torch.norm_except_dim(direction, 2, dim).detach().add(1).requires_grad_()
    same_as_cpu(torch._weight_norm, direction, length, dim)


def test_fake_quantization():
    x = torch.randn(4, 3, 5, requires_grad=True)
    scales, zeros = torch.tensor([0.1, 0.05, 0.3]), torch.tensor([0, 5, 9], dtype=torch.int32)
    same_as_cpu(torch.fake_quantize_per_tensor_affine, x, 0.1, 3, 0, 15)
    same_as_cpu(torch.fake_quantize_per_tensor_affine, x, scales[:1], zeros[1:2], 0, 15)
    same_as_cpu(torch.fake_quantize_per_channel_affine, x, scales, zeros, 1, 0, 15)


@pytest.mark.parametrize("by_channel, symmetric", [(False, False), (True, True)])
def test_the_fused_observer(by_channel, symmetric):
    def twice(x, switch, *state):
        options = (0.3, -128, 127, 0, by_channel, symmetric)
        return [torch.fused_moving_avg_obs_fake_quant(y, switch, switch, *state, *options) for y in (x, x * 0.5 + 1)]

    state = [torch.full((3 if by_channel else 1,), start) for start in (torch.inf, -torch.inf, 1.0, 0)]
    same_as_cpu(twice, torch.randn(3, 9, requires_grad=True), torch.ones(1).long(), *state[:3], state[3].int())


def test_rare_ops():
    x = torch.randn(3, 4, 2)
    same_as_cpu(torch.batch_norm_update_stats, x, torch.zeros(4), torch.ones(4), 0.1)
    same_as_cpu(torch._compute_linear_combination, x, torch.randn(2, 3))
    same_as_cpu(torch.native_channel_shuffle, x, 2)
    same_as_cpu(lambda x, t: torch.func.jvp(lambda x: F.glu(x, 1), (x,), (t,)), x, x.flip(0))
    with pytest.raises(RuntimeError, match="as promised"):
        torch._assert_async(torch.zeros((), device="keel"), "not as promised")
