import copy
import io

import pytest
import torch
from torch.utils import dlpack


@pytest.mark.parametrize("grow", [lambda x: x.resize_(8), lambda x: x.untyped_storage().resize_(64)])
def test_views_stay_tied_when_their_storage_grows(grow):
    x = torch.arange(4).to("keel")
    view = x[:2]
    grow(x)
    torch.save([view, x], file := io.BytesIO())
    for part, whole in ([view, x], copy.deepcopy([view, x]), torch.load(io.BytesIO(file.getvalue()))):
        before = whole[:4].tolist()
        part += 100
        assert whole[:4].tolist() == [before[0] + 100, before[1] + 100, 2, 3]
        assert part.untyped_storage().nbytes() == 64


@pytest.mark.parametrize("start", [0, 28])
@pytest.mark.parametrize("device", ["cpu", "keel"])
def test_a_handle_on_a_part_of_a_storage_cannot_grow(device, start):
    x, neighbour = torch.arange(32).to(device), torch.arange(32).to(device)
    sliced = x.new_empty(0).set_(x.untyped_storage()[8 * start : 8 * start + 32])
    for part in (dlpack.from_dlpack(dlpack.to_dlpack(x[start : start + 4])), sliced):
        with pytest.raises(RuntimeError, match="not resizable"):
            part.resize_(64)
    assert x.tolist() == neighbour.tolist() == list(range(32))


@pytest.mark.parametrize("dtype", [torch.float16, torch.int32, torch.bool, torch.complex64])
def test_new_memory_is_filled_under_deterministic_algorithms(dtype):
    def made(device):
        options = {"dtype": dtype, "device": device}
        return [
            torch.empty(3, **options),
            torch.empty_strided((2,), (3,), **options),
            torch.zeros(2, **options).resize_(5),
        ]

    torch.use_deterministic_algorithms(True)
    try:
        torch.testing.assert_close([x.cpu() for x in made("keel")], made("cpu"), equal_nan=True)
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_result_that_cannot_fit_is_refused_and_leaks_nothing():
    x = torch.ones(1, device="keel").expand(2**21, 2**21)
    before = torch.keel.memory_allocated()
    for make in (x.exp, x.clone, lambda: x @ x, lambda: torch.empty_like(x)):
        with pytest.raises(torch.OutOfMemoryError, match="needs"):
            make()
    assert torch.keel.memory_allocated() == before
