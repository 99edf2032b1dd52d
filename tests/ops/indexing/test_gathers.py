import pytest
import torch
import torch.nn.functional as F

from harness import same_as_cpu


@pytest.mark.parametrize("dtype", [torch.bool, torch.float16, torch.float32, torch.complex128])
@pytest.mark.parametrize("size", [3, 64])
def test_gathers(dtype, size):
    x, index = torch.randint(3, (size + 2, size)).to(dtype), torch.randint(size, (size, size))
    same_as_cpu(lambda x, i: (x.gather(1, i), x.index_select(0, i[0]), x.t().take(i - size)), x, index)


@pytest.mark.parametrize(
    "pick",
    [
        lambda x, i, m: x[i],
        lambda x, i, m: x[:, i, i[0]],
        lambda x, i, m: x[i, :, 1, None, -i.int()],
        lambda x, i, m: x.permute(3, 1, 0, 2)[:, i],
        lambda x, i, m: x[i.cpu(), [1]],
        lambda x, i, m: x[:, m],
        lambda x, i, m: x[..., m.cpu()[0], :],
        lambda x, i, m: x[i[:0]],
    ],
)
def test_advanced_indexing(pick):
    x = torch.randn(4, 5, 6, 4, requires_grad=True)
    same_as_cpu(pick, x, torch.randint(-3, 4, (2, 3)), torch.rand(5, 6) > 0.5, strides=True)


READS = {
    "embedding": (IndexError, lambda x, i: F.embedding(i, x)),
    "index": (IndexError, lambda x, i: x[i]),
    "index_select": (IndexError, lambda x, i: x.index_select(0, i)),
    "gather": (RuntimeError, lambda x, i: x[:, 0].gather(0, i)),
    "take": (IndexError, lambda x, i: x[:, 0].take(i)),
}


@pytest.mark.parametrize("name", READS)
@pytest.mark.parametrize("bad", [8, -20, 2**32 + 1])
def test_a_bad_index_raises_at_every_read_and_harms_nothing(name, bad):
    (kind, read), table = READS[name], torch.ones(9, 2).to("keel")[:8]
    result = read(table, torch.tensor([2, bad]).to("keel"))
    for spoiled in (result, result + 1, result):
        with pytest.raises(kind, match=f"{name}: index {bad} is out of bounds"):
            spoiled.cpu()
    assert table.sum().item() == 16


@pytest.mark.parametrize(
    ("kind", "call"),
    [
        (IndexError, lambda x, i: x[i.float()]),
        (IndexError, lambda x, i: x[i, i[:2]]),
        (IndexError, lambda x, i: x[i > 0]),
        (IndexError, lambda x, i: x[:0][i]),
        (IndexError, lambda x, i: x.index_select(0, i[None])),
        (RuntimeError, lambda x, i: x.gather(1, i[:, None])),
        (RuntimeError, lambda x, i: x.gather(0, i)),
    ],
)
def test_errors_are_the_cpus(kind, call):
    for device in ("cpu", "keel"):
        with pytest.raises(kind):
            call(torch.ones(2, 2, device=device), torch.zeros(3, dtype=torch.int64, device=device))


def test_indices_on_the_device_cannot_index_the_cpu():
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(3)[torch.tensor([0]).to("keel")]


@pytest.mark.parametrize("shape", [(), (0, 3), (4, 5), (3, 70, 200)])
def test_masks(shape):
    x = torch.randn(shape).relu()
    same_as_cpu(lambda x: (x.nonzero(), x.nonzero_static(size=11), x.masked_select(x > 1)), x, strides=0 not in shape)
    same_as_cpu(lambda x, source: x.masked_scatter(x > 0, source), x, torch.randn(x.numel() + 1))


def test_masks_broadcast_and_stride():
    x, mask = torch.randn(6, 4, 5, requires_grad=True), torch.rand(6, 1, 4) > 0.5
    same_as_cpu(lambda x, m: (x.mT.masked_select(m), x.clone().mT.masked_scatter_(m, x)), x, mask)


def test_a_mask_may_start_anywhere():
    x = torch.randn(203, requires_grad=True)
    same_as_cpu(lambda x, m: (x[3:][m[3:]], m[16:].nonzero(), x[0][m[0]]), x, x > 0)


def test_too_few_values_for_a_mask():
    x = torch.ones(3).to("keel")
    with pytest.raises(RuntimeError, match="number of ones in mask"):
        x.masked_scatter(x > 0, x[:2]).cpu()


def test_repeat_interleave():
    repeats = torch.tensor([0, 3, 0, 5000, 1])
    same_as_cpu(
        lambda x, r: (x.repeat_interleave(r, 1), r.repeat_interleave(r, output_size=5004)), torch.randn(2, 5), repeats
    )
    with pytest.raises(RuntimeError, match="negative"):
        torch.repeat_interleave(-repeats.to("keel"))
    with pytest.raises(RuntimeError, match="add up to 5004"):
        torch.repeat_interleave(repeats.to("keel"), output_size=7).cpu()
