import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

pytestmark = pytest.mark.filterwarnings("ignore:Sparse (CSR|CSC|BSR|BSC|invariant)")

LAYOUTS = {
    "coo": lambda x: x.to_sparse(),
    "csr": lambda x: x.to_sparse_csr(),
    "csc": lambda x: x.to_sparse_csc(),
    "bsr": lambda x: x.to_sparse_bsr((2, 2)),
    "bsc": lambda x: x.to_sparse_bsc((2, 2)),
}


def holey(*shape, share=0.3):
    return torch.randn(shape) * (torch.rand(shape) < share)


def repeating(*shape, dense=0, count=40):
    """A COO tensor with entries in no order, some of them in one place."""
    outer = shape[: len(shape) - dense]
    indices = torch.stack([torch.randint(size, (count,)) for size in outer])
    return torch.sparse_coo_tensor(indices, torch.randn(count, *shape[len(outer) :]), shape)


def parts(x):
    if x.layout == torch.strided:
        return [x]
    if x.is_sparse:
        return [x.coalesce().indices(), x.coalesce().values()]
    by_row = x.layout in (torch.sparse_csr, torch.sparse_bsr)
    return [*((x.crow_indices(), x.col_indices()) if by_row else (x.ccol_indices(), x.row_indices())), x.values()]


def alike(function, *args, entries=True):
    """Compares results and gradients with the CPU's: layouts, values, and which entries they have."""

    def run(device):
        given = tree_map_only(
            torch.Tensor, lambda x: x.detach().to(device, copy=True).requires_grad_(x.requires_grad), args
        )
        results = tree_leaves(function(*given))
        if leaves := [x for x in tree_leaves(given) if getattr(x, "requires_grad", False)]:
            results += torch.autograd.grad(results[0].to_dense().sin().sum(), leaves)
        return results

    for got, want in zip(run("keel"), run("cpu"), strict=True):
        assert (got.device.type, got.layout, got.shape) == ("keel", want.layout, want.shape)
        got, want = got.detach().cpu(), want.detach()
        pairs = zip(parts(got), parts(want)) if entries else [(got.to_dense(), want.to_dense())]
        for ours, theirs in pairs:
            torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("source", LAYOUTS)
def test_every_layout_converts_to_every_other(source):
    dense = holey(6, 8)
    x = LAYOUTS[source](dense.to("keel"))
    alike(LAYOUTS[source], dense)
    for convert in LAYOUTS.values():
        assert convert(x).to_dense().cpu().equal(dense) and convert(x).cpu().to_dense().equal(dense)
    if source in ("coo", "csr", "csc"):
        alike(lambda x: [LAYOUTS[name](x) for name in ("csr", "csc", "bsr")], x.cpu())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_printing_copying_and_saving(layout):
    x = LAYOUTS[layout](torch.arange(16.0).view(4, 4).triu()).to("keel")
    assert "device='keel:0'" in repr(x) and "15." in repr(x)
    torch.save(x, file := io.BytesIO())
    file.seek(0)
    twins = [torch.load(file), pickle.loads(pickle.dumps(x)), x.clone(), x.half().float()]
    for twin in twins + ([copy.deepcopy(x)] if x.is_sparse else []):
        assert twin.device == x.device and all(a.equal(b) for a, b in zip(parts(twin), parts(x)))
    assert x.to("cpu", non_blocking=True).to_dense().equal(x.to_dense().cpu())


def test_making_on_the_device():
    def make(indices, values, offsets):
        return (
            torch.sparse_coo_tensor(indices, values, check_invariants=True),
            torch.sparse_csr_tensor(offsets, indices[1], values, (3, 5), check_invariants=True),
            torch.zeros(2, 3, layout=torch.sparse_coo, device=values.device),
        )

    alike(make, torch.tensor([[0, 0, 2], [1, 4, 0]]), torch.randn(3).requires_grad_(), torch.tensor([0, 2, 2, 3]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.bool, torch.complex64])
@pytest.mark.parametrize("dense", [0, 1])
def test_coalescing(dtype, dense):
    alike(
        lambda x: (x.coalesce().indices(), x.coalesce().values(), x.to_dense()),
        repeating(3, 4, 2, dense=dense).to(dtype),
    )


@pytest.mark.parametrize("layout", ["coo", "csr"])
def test_arithmetic(layout):
    def compute(a, b, dense):
        changed = dense.clone().add_(a, alpha=2), a.clone().add_(b), a.clone().mul_(2)
        return a + b, a * b, dense + a, a * dense, a * 2.5, a.sin(), a.relu(), dense.sparse_mask(a), a.sum(), *changed

    alike(compute, *(LAYOUTS[layout](holey(6, 8)) for _ in range(2)), torch.randn(6, 8), entries=layout == "coo")


def test_gradients_of_arithmetic_and_selection():
    a, b = (repeating(4, 5, 2, dense=1).coalesce().requires_grad_() for _ in range(2))
    alike(lambda a, b: (a * b - a / 3).t() if a.dim() == 2 else a * b - a / 3, a, b)
    alike(lambda a, index: a.index_select(1, index), a.detach(), torch.tensor([4, -1, 0, 2, 2]))
    alike(lambda a, b: torch.cat([a, b], 1).permute(1, 0, 2)[3], a.detach(), b.detach())


@pytest.mark.parametrize("dims", [0, 2, (0, 1), (1, 2), (0, 1, 2)])
def test_sums(dims):
    alike(lambda x: torch.sparse.sum(x, dims), repeating(4, 5, 2, dense=1).requires_grad_())


@pytest.mark.parametrize("dim", [0, 1, (0, 1)])
def test_sums_of_csr(dim):
    alike(lambda x: x.sum(dim, keepdim=True), holey(6, 8).to_sparse_csr())


@pytest.mark.parametrize("function", [torch.sparse.softmax, torch.sparse.log_softmax])
@pytest.mark.parametrize("dim", [0, 1, 2])
def test_softmax(function, dim):
    alike(lambda x: function(x, dim), repeating(4, 5, 3, dense=1, count=12).coalesce().requires_grad_())


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("columns", [1, 8])
def test_products_with_rows_of_very_different_lengths(layout, columns):
    a = holey(6, 2400, share=torch.tensor([0, 1, 0.001, 0.02, 0, 0.5])[:, None])
    b, x = torch.randn(2400, columns), LAYOUTS[layout](a).to("keel")
    torch.testing.assert_close((x @ b.to("keel")).cpu(), a @ b, rtol=1e-4, atol=1e-3)
    torch.testing.assert_close((b.T.to("keel") @ x.t()).cpu(), b.T @ a.T, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("layout", ["coo", "csr"])
def test_products_with_gradients(layout):
    a, b = LAYOUTS[layout](holey(6, 8)).requires_grad_(), torch.randn(8, 4, requires_grad=True)
    alike(torch.sparse.mm, a, b)
    alike(lambda c, a, b: torch.sparse.addmm(c, a, b, beta=2, alpha=3), torch.randn(4, requires_grad=True), a, b)
    alike(lambda a, b: (a @ b[:, 0], nn.functional.linear(a, b.T)), a.detach(), b.detach())


def test_other_products():
    alike(torch.bmm, repeating(3, 4, 5), torch.randn(3, 5, 2))
    alike(torch.hspmm, repeating(30, 5, count=9), torch.randn(5, 2))
    alike(torch.sparse.mm, *(repeating(7, 7, count=12).coalesce().requires_grad_() for _ in range(2)))
    alike(torch.mm, repeating(4, 5).long(), torch.randint(9, (5, 3)))
    alike(torch.mm, torch.zeros(4, 0).to_sparse_csr(), torch.zeros(0, 3))


@pytest.mark.parametrize("reduce", ["sum", "mean", "amax", "amin"])
def test_products_with_a_reduction(reduce):
    a = holey(9, 8).to_sparse_csr().requires_grad_()
    alike(lambda a, b: torch.sparse.mm(a, b, reduce), a, torch.randn(8, 3, requires_grad=True))


@pytest.mark.parametrize("batch", [(), (2,)])
def test_sampled_products(batch):
    given = holey(6, 8).to_sparse_csr(), torch.randn(*batch, 6, 12), torch.randn(*batch, 12, 8)
    given = [x.requires_grad_(not batch) for x in given]
    alike(lambda *x: torch.sparse.sampled_addmm(*x, beta=0.5, alpha=2), *given)


@pytest.mark.parametrize("layer", [nn.Embedding, nn.EmbeddingBag])
@pytest.mark.parametrize(
    "optimizer",
    [lambda p: torch.optim.SGD(p, 0.1, 0.9), lambda p: torch.optim.Adagrad(p, 0.1), torch.optim.SparseAdam],
)
def test_training_embeddings(layer, optimizer):
    def train(weight, tokens):
        table = layer.from_pretrained(weight, freeze=False, sparse=True, padding_idx=1)
        stepper = optimizer(list(table.parameters()))
        for batch in tokens:
            stepper.zero_grad()
            table(batch).square().sum().backward()
            stepper.step()
        return table.weight, table.weight.grad

    alike(train, torch.randn(20, 4), torch.randint(20, (3, 4, 5)))


def test_a_sparse_gradient_of_gather():
    alike(
        lambda x, i: x.gather(1, i, sparse_grad=True), torch.randn(3, 4, requires_grad=True), torch.randint(4, (3, 2))
    )


USES = [
    lambda x: x.to_dense(),
    lambda x: x @ torch.ones(3, 4, device="keel"),
    lambda x: x.t() @ torch.ones(3, 4, device="keel"),
    lambda x: torch.ones(3, 3, device="keel").add_(x),
    lambda x: x * torch.ones(3, 3, device="keel"),
    lambda x: x.to_sparse_csc(),
]


@pytest.mark.parametrize("bad", [3, -1, 2**40])
@pytest.mark.parametrize("use", USES)
def test_an_index_out_of_range_raises(bad, use):
    indices, values = torch.tensor([[0, 1], [0, bad]], device="keel"), torch.ones(2, device="keel")
    offsets = torch.tensor([0, 1, 2, 2], device="keel")
    for x in (
        torch.sparse_coo_tensor(indices, values, (3, 3), check_invariants=False),
        torch.sparse_csr_tensor(offsets, indices[1], values, (3, 3), check_invariants=False),
    ):
        with pytest.raises(IndexError, match=f"index {bad} is out of bounds"):
            use(x).cpu()
        assert str(bad) in str(x)


@pytest.mark.parametrize("offsets", [[0, 2, 1, 2], [1, 1, 2, 2], [0, 1, 1, 1], [0, 1, 2, 900]])
def test_bad_offsets_raise(offsets):
    given = [torch.tensor(x, device="keel") for x in (offsets, [0, 1], [1.0, 2.0])]
    with pytest.raises(RuntimeError):
        torch.sparse_csr_tensor(*given, (3, 3), check_invariants=True)
    for use in USES[:2]:
        with pytest.raises(RuntimeError, match="offsets|compressed indices"):
            use(torch.sparse_csr_tensor(*given, (3, 3), check_invariants=False)).cpu()
