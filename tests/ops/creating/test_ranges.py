import pytest
import torch


@pytest.mark.parametrize(
    ("numbers", "dtype"),
    [
        ((0,), None),
        ((5000,), None),
        ((2**62, 2**62 + 7, 3), None),
        ((5, -3, -0.5), None),
        ((-1000, 1000, 0.1), None),
        ((1e-30, 1e-29, 1e-30), None),
        ((1, 2, 1e30), None),
        ((2**24 - 4, 2**24 + 4), torch.float32),
        ((0, 3, 0.25), torch.bfloat16),
        ((250, 260), torch.uint8),
    ],
)
def test_arange_is_as_exact_as_float64(numbers, dtype):
    got, want = torch.arange(*numbers, dtype=dtype, device="keel"), torch.arange(*numbers, dtype=dtype)
    if want.dtype is torch.float32:
        want = torch.arange(*numbers, dtype=torch.float64).float()
    noise = 1e-15 * max(map(abs, numbers[:2])) if want.is_floating_point() else 0
    torch.testing.assert_close(got.cpu(), want, rtol=2e-7 if noise else 0, atol=10 * noise)


def test_out_keeps_a_shape_that_fits():
    out = torch.empty(2, 3, device="keel")
    assert torch.arange(6, out=out).tolist() == [[0, 1, 2], [3, 4, 5]]
    assert torch.arange(1, 3, out=out.new_empty(0)).tolist() == [1, 2]


@pytest.mark.parametrize("numbers", [(0, 1, 0), (0, 1, -1), (0, float("inf")), (0, 1e30)])
def test_bad_ranges(numbers):
    with pytest.raises(RuntimeError, match="arange"):
        torch.arange(*numbers, device="keel")


@pytest.mark.parametrize("numbers", [(0, 3.1), (0.7, 5, 1.5), (-1.5, 2.5, 1.0), (5, 0.5, -1.5), (0.0, 4.0, 2.0)])
def test_fractions_make_as_many_integers_as_on_the_cpu(numbers):
    assert (
        torch.arange(*numbers, dtype=torch.int64, device="keel").cpu().equal(torch.arange(*numbers, dtype=torch.int64))
    )
