import math

import pytest
import torch

from harness import same_as_cpu


def whole(*shape, dtype=torch.float32):
    return torch.randint(-3, 4, shape).to(dtype)


@pytest.mark.parametrize("op", ["sum", "prod", "mean", "amax", "amin"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_scatter_reduce(either_path, op, dtype):
    x, index, source = whole(4, 6, dtype=dtype), torch.randint(5, (3, 7)), whole(5, 8, dtype=dtype)
    for include_self in (True, False):
        same_as_cpu(torch.scatter_reduce, x, 1, index, source, op, include_self=include_self)


@pytest.mark.parametrize("op", ["amax", "amin"])
def test_extremes_keep_nan_from_either_side(either_path, op):
    x = torch.tensor([math.nan, -math.nan, -1, 1, -5, 5])
    source = torch.tensor([[9, 9, math.nan, -math.nan, -2, 2], [-9, -9, -7, 7, -math.inf, math.inf]]).flatten()
    same_as_cpu(torch.scatter_reduce, x, 0, torch.arange(12) % 6, source, op)


@pytest.mark.parametrize("columns", [(), (8,)])
@pytest.mark.parametrize("places", [1, 700])
def test_heavy_collisions(either_path, places, columns):
    index, source = torch.randint(places, (40_000,)), whole(40_000, *columns)
    same_as_cpu(torch.index_add, whole(places, *columns), 0, index, source, alpha=2, rtol=0, atol=0)


def test_halves_accumulate_in_float32(either_path):
    ones = torch.ones(4000, dtype=torch.half, device="keel")
    assert ones[:2].scatter_add(0, torch.zeros_like(ones, dtype=torch.int64), ones).tolist() == [4000, 1]


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int16, torch.float16, torch.float64, torch.complex64])
def test_accumulating_into_a_narrow_view_spares_its_neighbours(dtype):
    def add(x, index, values):
        return [x[start : start + 5].index_put_((index,), values, accumulate=True) for start in (1, 2, 3)]

    same_as_cpu(add, torch.zeros(11, dtype=dtype), torch.tensor([4, 1, 1]), torch.ones(3, dtype=dtype))


def test_repeatable_sums_repeat_and_the_last_store_wins():
    index, source = torch.randint(9, (20_000,)), torch.randn(20_000)
    torch.use_deterministic_algorithms(True)
    try:
        same_as_cpu(torch.scatter, torch.zeros(9), 0, index, source)
        sums = [torch.zeros(9).to("keel").scatter_add(0, index.to("keel"), source.to("keel")) for _ in range(3)]
    finally:
        torch.use_deterministic_algorithms(False)
    assert sums[0].equal(sums[1]) and sums[0].equal(sums[2])


def test_among_few_equal_indices_the_last_wins():
    same_as_cpu(torch.index_copy, torch.zeros(3, 5), 0, torch.randint(3, (200,)), torch.randn(200, 5))


def test_large_stores():
    x, order = torch.zeros(4000, 4), torch.randperm(4000)
    same_as_cpu(
        lambda x, i, v: (x.index_copy(0, i, v), x.t().scatter(1, i.expand(4, -1), v.t())), x, order, whole(4000, 4)
    )


def test_fills_and_puts():
    def write(x, index, values):
        x = x.t()
        filled = x.index_fill(1, -index, 2.5), x.index_fill(0, index, values[0]), x.scatter(1, index[None], 7)
        return *filled, x.put(index - 9, values), x.put_(index, values, True), x.index_reduce(0, index, x[:3], "amax")

    same_as_cpu(write, whole(4, 5), torch.tensor([3, 0, 2]), whole(3))


@pytest.mark.parametrize(
    "key",
    [lambda i, m: i, lambda i, m: (..., i.cpu()), lambda i, m: (i, slice(None), -i), lambda i, m: (slice(None), m)],
)
def test_assignment(key):
    def assign(x, index, mask):
        y, z, where = x.clone(), x.clone(), key(index, mask)
        y[where], z[where] = 3, x[where] * 2
        return y, z

    same_as_cpu(assign, torch.randn(4, 5, 6, requires_grad=True), torch.tensor([3, 0, 1]), torch.rand(5) > 0.5)


def test_indices_that_live_in_the_target():
    x = torch.tensor([[2, 9], [0, 9], [1, 9]]).to("keel")
    x[x[:, 0]] = torch.tensor([[5], [6], [7]]).to("keel")
    assert x[:, 0].tolist() == [6, 7, 5]
    with pytest.raises(RuntimeError, match="single memory location"):
        x.index_add_(0, torch.arange(3).to("keel"), x)


@pytest.mark.parametrize(
    ("kind", "write"),
    [
        (RuntimeError, lambda x, i, v: x.scatter_(0, i, v)),
        (RuntimeError, lambda x, i, v: x.scatter_add_(0, i, v)),
        (IndexError, lambda x, i, v: x.index_add_(0, i, v)),
        (IndexError, lambda x, i, v: x.index_fill_(0, i, 1)),
        (IndexError, lambda x, i, v: x.index_put_((i,), v)),
    ],
)
def test_a_bad_index_raises(either_path, kind, write):
    for bad in (4, -5, 2**32):
        x = torch.zeros(4).to("keel")
        write(x, torch.tensor([0, bad]).to("keel"), torch.ones(2).to("keel"))
        with pytest.raises(kind, match=f"index {bad} is out of bounds"):
            x.cpu()


@pytest.mark.parametrize("place", [0, 3])
def test_filling_from_an_element_of_the_target(place):
    def fills(x, index):
        a, b, c, d, e, f = (x.clone() for _ in range(6))
        a[x > 0], b[x > 0] = a[place], b[place : place + 1]
        filled = c.fill_(c[place]), d.masked_fill_(x > 0, d[place]), e.index_fill_(0, index, e[place])
        with torch.keel.configure(fallback="allow"):  # with another mask, the CPU would read what it has just written
            return a, b, *filled, f.masked_scatter_(x > 0, f[place:5])

    same_as_cpu(fills, torch.tensor([-1.0, -2, -3, -4, -5, 6, 7]), torch.tensor([1, 5]))
