import warnings

import pytest
import torch

from torch_keel.frontend.fallback import run_on_cpu

aten = torch.ops.aten


@torch.library.custom_op("keel_tests::triple", mutates_args=(), device_types="cpu")
def triple(x: torch.Tensor) -> torch.Tensor:
    return x * 3


@torch.library.custom_op("keel_tests::only_cuda", mutates_args=(), device_types="cuda")
def only_cuda(x: torch.Tensor) -> torch.Tensor:
    return x * 3


def on_cpu(op, *args, **kwargs):
    with torch.keel.configure(fallback="allow"):
        return run_on_cpu(op, args, kwargs, "the test says so")


def test_the_three_modes():
    x = torch.arange(3.0).to("keel")
    torch.keel.fallbacks(reset=True)
    with torch.keel.configure(fallback="error"), pytest.raises(NotImplementedError, match="triple.*fallback"):
        triple(x)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        with torch.keel.configure(fallback="allow"):
            triple(x)
        assert not seen
        with torch.keel.configure(fallback="warn"):
            results = [triple(x), triple(x)]
    assert [(warning.filename, "triple" in str(warning.message)) for warning in seen] == [(__file__, True)]
    assert all(result.is_keel and result.tolist() == [0, 3, 6] for result in results)
    assert torch.keel.fallbacks(reset=True) == {"keel_tests::triple": 3}
    assert torch.keel.fallbacks() == {}


def test_an_op_that_the_cpu_lacks_too():
    with torch.keel.configure(fallback="allow"), pytest.raises(NotImplementedError, match="CPU has no kernel"):
        only_cuda(torch.ones(1).to("keel"))


def test_convolutions_reach_the_cpus_own_op():
    x, weight, options = torch.randn(1, 2, 5), torch.randn(3, 2, 2), ([1], [0], [1], False, [0], 1)
    y = torch.convolution(x, weight, None, *options)
    moved = [each.to("keel") for each in (y, x, weight)]
    got = on_cpu(aten.convolution_overrideable.default, *moved[1:], None, *options)
    grads = on_cpu(aten.convolution_backward_overrideable.default, *moved, *options, [True] * 3)
    want = y, *aten.convolution_backward(y, x, weight, [3], *options, [True] * 3)
    torch.testing.assert_close([each.cpu() for each in (got, *grads)], want)


def test_in_place_writes_only_its_view():
    expected = torch.arange(12.0).view(3, 4)
    base = expected.to("keel")
    view = base[1:, 1::2]
    assert on_cpu(aten.mul_.Tensor, view, base[1:, 1::2]) is view
    expected[1:, 1::2] **= 2
    assert base.cpu().equal(expected)


def test_out_is_resized_and_returned():
    x = torch.randn(3, 5)
    outs = {"values": torch.empty(0, device="keel"), "indices": torch.empty(0, dtype=torch.long, device="keel")}
    values, indices = on_cpu(aten.sort.values, x.to("keel"), **outs)
    assert values is outs["values"] and indices is outs["indices"]
    torch.testing.assert_close((values.cpu(), indices.cpu()), tuple(x.sort()))


def test_overlap_is_refused_as_on_the_cpu():
    x = torch.arange(6.0).to("keel")
    with pytest.raises(RuntimeError, match="single memory location"):
        on_cpu(aten.add_.Tensor, x[1:], x[:-1])
    assert x.tolist() == list(range(6))


def test_results_keep_the_cpus_strides_and_lazy_bits_count():
    z = torch.randn(3, 4, dtype=torch.complex64)
    result = on_cpu(aten.exp.default, z.to("keel").mH)
    assert result.stride() == z.mH.exp().stride()
    torch.testing.assert_close(result.cpu(), z.mH.exp())


def test_running_statistics_are_updated():
    x, mean, variance = torch.randn(8, 3), torch.zeros(3), torch.ones(3)
    moved = [tensor.to("keel") for tensor in (x, mean, variance)]
    on_cpu(aten.native_batch_norm.default, moved[0], None, None, *moved[1:], True, 0.1, 1e-5)
    aten.native_batch_norm(x, None, None, mean, variance, True, 0.1, 1e-5)
    torch.testing.assert_close([tensor.cpu() for tensor in moved[1:]], [mean, variance])


def test_a_number_where_the_schema_says_tensor():
    x = torch.tensor([5, -7], dtype=torch.int8)
    torch.testing.assert_close(on_cpu(aten.remainder.Tensor, x.to("keel"), 2.5).cpu(), x % 2.5)


def test_random_ops_use_the_devices_state():
    rates = torch.full((20,), 5.0).to("keel")
    torch.manual_seed(3)
    cpu_state = torch.get_rng_state()
    first, second = (on_cpu(aten.poisson.default, rates).tolist() for _ in range(2))
    torch.keel.manual_seed(3)
    assert on_cpu(aten.poisson.default, rates).tolist() == first != second
    assert torch.get_rng_state().equal(cpu_state)


def test_mixed_devices_are_refused_but_scalars_and_indices_are_not():
    x = torch.arange(3.0).to("keel")
    with pytest.raises(RuntimeError, match="keel:0 and cpu"):
        on_cpu(aten.add.Tensor, x, torch.ones(3))
    assert on_cpu(aten.add.Tensor, x, torch.tensor(1.0)).tolist() == [1, 2, 3]
    assert on_cpu(aten.index.Tensor, x, [torch.tensor([2])]).tolist() == [2]


@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_sparse_tensors_fall_back_or_say_why_not():
    x = torch.eye(2).to("keel")
    made = on_cpu(aten._to_sparse.default, x)
    assert made.device == x.device and made.to_dense().equal(x)
    for target, other in ((made, x.flip(0).to_sparse()), (x.to_sparse_csr(), x.flip(0).to_sparse_csr())):
        assert on_cpu(aten.add_.Tensor, target, other) is target and target.to_dense().tolist() == [[1, 1], [1, 1]]
    with pytest.raises(NotImplementedError, match="takes no Sparse tensors"):
        made.exp()
