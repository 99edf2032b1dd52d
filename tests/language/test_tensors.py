"""Indexing by coordinates, its checks, shared memory and atomics."""

import pytest
import torch

from harness import to_keel
from torch_keel import language as kl


@torch.keel.kernel
def copy(out, x):
    at = kl.position()
    out[at] = x[at]


@torch.keel.kernel
def scatter(out, places, x):
    (i,) = kl.position()
    out[places[i]] = x[i]


@torch.keel.kernel
def gather(out, places, x):
    (i,) = kl.position()
    out[i] = x[places[i]]


LAYOUTS = {
    "transposed": lambda x: x.t(),
    "with gaps": lambda x: x[1::2, 1::3],
    "expanded": lambda x: x[:1].expand(4, -1),
    "conjugated": lambda x: (x * (1 + 2j)).conj(),
    "negated": lambda x: (x * (1 + 2j)).conj().imag,
    "zeros with no memory": lambda x: torch._efficientzerotensor(x.shape, device=x.device),
    "empty": lambda x: x[:0],
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_an_input_is_read_as_pytorch_reads_it(layout):
    x = torch.randn(6, 10)
    want, given = layout(x), layout(x.to("keel"))
    for _ in range(2):  # a first launch takes another path
        copy(out := torch.empty(want.shape, dtype=want.dtype, device="keel"), given, grid=want.shape)
        assert out.cpu().equal(want.clone())


def test_an_output_may_have_gaps_and_be_conjugated():
    x, whole = torch.randn(3, 4, dtype=torch.complex64), torch.zeros(4, 6, dtype=torch.complex64, device="keel")
    copy(whole[:, ::2].t().conj(), x.to("keel"), grid=(3, 4))
    assert whole[:, ::2].cpu().equal(x.t().conj().clone()) and not whole[:, 1::2].any()


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int16, torch.int64, torch.float16, torch.bfloat16])
def test_a_store_converts(dtype):
    x = torch.rand(3, 1, 7) * 100
    copy(out := torch.empty(3, 1, 7, dtype=dtype, device="keel"), x.to("keel"), grid=x.shape)
    assert out.cpu().equal(x.to(dtype))


@pytest.mark.parametrize("place", [8, -1, 2**32 + 1, -(2**40)])
def test_a_store_out_of_range_raises_and_harms_no_other_tensor(place):
    before, out, after = (torch.full((8,), 5.0, device="keel") for _ in range(3))
    places, x = torch.tensor([0, place], device="keel"), torch.ones(2, device="keel")
    scatter(out, places, x, grid=2)
    with pytest.raises(IndexError, match=r"test_tensors.py:\d+: index .* axis 0 of `out`, whose size is 8"):
        out.cpu()
    assert before.tolist() == after.tolist() == [5] * 8 and x.tolist() == [1, 1]
    assert out.fill_(2).tolist() == [2] * 8


def test_a_load_out_of_range_raises_even_inside_the_storage():
    x, out = torch.arange(9.0, device="keel"), torch.empty(1, device="keel")
    gather(out, torch.tensor([3], device="keel"), x[:3], grid=1)
    with pytest.raises(IndexError, match="index 3 is out of range"):
        (out + 1).cpu()
    copy(out := torch.empty(2, 4, device="keel"), x.view(3, 3), grid=(2, 4))
    with pytest.raises(IndexError, match="axis 1 of `x`"):
        out.cpu()
    copy(out := torch.empty(2, device="keel"), x[:0], grid=2)
    with pytest.raises(IndexError, match="whose size is 0"):
        out.cpu()


def test_an_author_may_opt_out_of_the_checks():
    unchecked = torch.keel.kernel(gather.__wrapped__, check_bounds=False)
    x, out = torch.randn(5, device="keel"), torch.empty(5, device="keel")
    given = out, torch.arange(4, -1, -1, device="keel"), x
    unchecked(*given, grid=5)
    assert out.equal(x.flip(0))
    # The host can see that the other two indices are in range.
    assert gather.source(*given, grid=5).count("fault") == unchecked.source(*given, grid=5).count("fault") + 1


def test_what_the_host_proves_for_some_sizes_is_not_assumed_for_others():
    @torch.keel.kernel
    def total(out, x, count):
        (row,), held = kl.position(), kl.var(x[0, 2])
        for i in kl.range(count):
            held.value += x[row, i]
        out[row] = held.value

    for rows, columns, count, grid in [
        (4, 5, 5, 4),
        (6, 7, 6, 5),
        (6, 7, 8, 5),
        (6, 7, 6, 7),
        (6, 2, 2, 5),
        (3, 9, 9, 3),
    ]:
        total(out := torch.zeros(8, device="keel"), torch.ones(rows, columns, device="keel"), count, grid=grid)
        if count <= columns > 2 and grid <= rows:
            assert out[:grid].tolist() == [count + 1] * grid
        else:
            with pytest.raises(IndexError, match="`x`"):
                out.cpu()


def test_get_gives_a_default_and_a_negative_constant_counts_from_the_end():
    @torch.keel.kernel
    def neighbours(out, x, scale):
        (i,) = kl.position()
        out[i] = (x.get(i - 1) + x.get(i + 1, 100) + x[-1]) * scale[()]

    x = torch.tensor([1.0, 2, 4], device="keel")
    neighbours(out := torch.empty_like(x), x, torch.tensor(2, device="keel"), grid=3)
    assert out.tolist() == [12, 18, 212]


@pytest.mark.parametrize("dtype", [torch.int32, torch.float32])
def test_atomic_sums(dtype):
    @torch.keel.kernel
    def count(bins, tickets, places):
        (i,) = kl.position()
        tickets[i] = bins.atomic_add(places[i], 1)

    places, bins = torch.randint(3, (700,)), torch.zeros(3, dtype=dtype, device="keel")
    count(bins, tickets := torch.empty(700, device="keel"), places.to("keel"), grid=700)
    assert bins.tolist() == places.bincount().tolist()
    assert sorted(tickets.cpu()[places == 0].tolist()) == list(range(int(bins[0])))
    torch.use_deterministic_algorithms(True)
    try:
        if dtype.is_floating_point:
            with pytest.raises(RuntimeError, match="deterministic"):
                count(bins, tickets, places.to("keel"), grid=700)
    finally:
        torch.use_deterministic_algorithms(False)


def test_shared_memory_with_atomics():
    @torch.keel.kernel(group_size=64)
    def extremes(out, x):
        (row,), held = kl.position(), kl.shared(2, torch.int32)
        with kl.when(kl.local_id() < 2):
            held[kl.local_id()] = x[row, 0]
        kl.barrier()
        for i in kl.group_range(x.shape[1]):
            held.atomic_min(0, x[row, i])
            held.atomic_max(1, x[row, i])
        kl.barrier()
        out.atomic_min(0, held[0])
        out.atomic_max(1, held[1])

    x, out = torch.randint(-999, 999, (3, 100), dtype=torch.int32), torch.zeros(2, dtype=torch.int32, device="keel")
    extremes(out, x.to("keel"), grid=3)
    assert out.tolist() == [x.min(), x.max()]


def test_shared_memory_is_checked_too():
    @torch.keel.kernel(group_size=32)
    def overrun(out):
        held = kl.shared(31)
        held[kl.local_id()] = 1
        kl.barrier()
        out[0] = held[0]

    overrun(out := torch.empty(1, device="keel"), grid=1)
    with pytest.raises(IndexError, match="index 31 .* `shared memory`"):
        out.cpu()


@torch.keel.kernel(group_size=32)
def scale_rows(out, x, weight):
    (row,) = kl.position()
    for i in kl.group_range(x.shape[1]):
        out[row, i] = x[row, i] * weight[i] + x.get((row, i + 1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("columns", [slice(0, 512), slice(4, 104), slice(1, 38)], ids=["aligned", "by 4", "odd"])
def test_a_group_takes_a_row_in_vectors_of_any_width(columns, dtype):
    x = torch.randn(3, 512).to(dtype)[:, columns]
    weight, out = torch.randn(x.shape[1]), torch.empty(x.shape, dtype=dtype, device="keel")
    scale_rows(out, to_keel(x), weight.to("keel"), grid=3)
    torch.testing.assert_close(out.cpu(), (x * weight + torch.nn.functional.pad(x[:, 1:], (0, 1))).to(dtype))


def test_rows_of_any_length_in_turn():
    for length in 0, 4, 124, 128, 132, 256, 260, 512, 516, 2000, 128, 31, 32, 33:
        x, out = torch.randn(2, length), torch.empty(2, length, device="keel")
        scale_rows(out, x.to("keel"), torch.full((length,), 2.0, device="keel"), grid=2)
        torch.testing.assert_close(out.cpu(), 2 * x + torch.nn.functional.pad(x, (0, 1))[:, 1:])


def test_a_short_row_is_loaded_once():
    @torch.keel.kernel(group_size=32)
    def centre(out, x):
        total = kl.var(0.0)
        for i in kl.group_range(x.shape[0]):
            total.value += x[i]
        mean = kl.group_sum(total.value) / x.shape[0]
        for i in kl.group_range(x.shape[0]):
            out[i] = x[i] - mean

    x = torch.randn(256, device="keel")
    centre(out := torch.empty_like(x), x, grid=1)
    torch.testing.assert_close(out, x - x.mean())
    assert centre.source(out, x, grid=1).count("= load ") == 2


@pytest.mark.parametrize("short", ["out", "weight"])
def test_vectors_are_checked(short):
    x, whole = torch.ones(1, 64, device="keel"), torch.zeros(1, 64, device="keel")
    scale_rows(whole[:, :60] if short == "out" else whole, x, x[0, :62] if short == "weight" else x[0], grid=1)
    with pytest.raises(IndexError, match=f"`{short}`"):
        whole.cpu()


def test_accesses_in_a_group_range_keep_their_order():
    @torch.keel.kernel(group_size=32)
    def twice(out, other, x):
        for i in kl.group_range(x.shape[0]):
            out[i] = x[i]
            out[i] += out[i]
            other[i] = 1
            with kl.when(x[i] > 0):
                other[i] = 2

    x = torch.randn(256, device="keel")
    twice(out := torch.empty_like(x), other := torch.empty_like(x), x, grid=1)
    assert out.equal(2 * x) and other.equal(1.0 + (x > 0))
