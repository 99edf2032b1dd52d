import pytest
import torch
import torch.nn.functional as F

from harness import same_as_cpu

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")


def rows(*shape, lengths=(2, 5, 3)):
    return [torch.randn(n, *shape, requires_grad=True) for n in lengths]


@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_layers_and_padding(layout):
    def run(parts, weight):
        x = torch.nested.as_nested_tensor(parts, layout=layout)
        y = F.gelu(F.linear(x * 2, weight)).softmax(-1)
        return torch.nested.to_padded_tensor(y, -1.0, (3, 6, 5)), (x + x).unbind()

    same_as_cpu(run, rows(4), torch.randn(5, 4, requires_grad=True))


@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_moving_and_printing(layout):
    parts = [x.detach() for x in rows(4)]
    for x in (
        torch.nested.nested_tensor(parts, layout=layout).to("keel"),
        torch.nested.nested_tensor(parts, layout=layout, device="keel"),
    ):
        assert x.device.type == "keel" and "nested" in repr(x).lower()
        assert all(a.equal(b) for a, b in zip(x.cpu().unbind(), parts, strict=True))


def test_reductions_along_the_jagged_axis():
    def run(parts):
        x = torch.nested.as_nested_tensor(parts, layout=torch.jagged)
        return x.sum(1), x.mean(1, keepdim=True), x.amax(1), x.softmax(1).values()

    same_as_cpu(run, [x.detach() for x in rows(4)])
    same_as_cpu(
        lambda parts: torch.nested.as_nested_tensor(parts, layout=torch.jagged).amin(1),
        [torch.arange(n) + 7 for n in (2, 3)],
    )


@pytest.mark.parametrize(("causal", "crossed"), [(False, True), (True, True), (True, False)])
def test_jagged_attention(causal, crossed):
    def run(queries, keys):
        if queries[0].is_cpu:
            pairs = [(q.transpose(0, 1), (k if crossed else q).transpose(0, 1)) for q, k in zip(queries, keys)]
            return torch.cat(
                [F.scaled_dot_product_attention(q, k, k, is_causal=causal).transpose(0, 1) for q, k in pairs]
            )
        q, k = (torch.nested.as_nested_tensor(x, layout=torch.jagged).transpose(1, 2) for x in (queries, keys))
        k = k if crossed else q
        return F.scaled_dot_product_attention(q, k, k, is_causal=causal).transpose(1, 2).values()

    keys = [x.requires_grad_(crossed) for x in rows(2, 8, lengths=(4, 1, 7))]
    same_as_cpu(run, rows(2, 8), keys, rtol=1e-4, atol=1e-5)


def test_sizes_that_are_on_the_device_are_not_read_as_addresses():
    sizes, strides, offsets = (torch.tensor(x, device="keel") for x in ([[1], [3]], [[1], [1]], [0, 1]))
    values = torch.arange(6.0, device="keel")
    viewed = torch._nested_view_from_buffer(values, sizes, strides, offsets)
    assert [x.tolist() for x in viewed.unbind()] == [[0], [1, 2, 3]]
    padded = torch._nested_from_padded(values.view(2, 3), sizes)
    assert [x.tolist() for x in padded.unbind()] == [[0], [3, 4, 5]]
