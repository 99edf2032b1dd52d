import torch

from torch_keel.bridge import planning
from torch_keel.kernels.general.elementwise import copy


def test_a_reader_that_cannot_be_written_is_tried_once_and_spoils_no_other(monkeypatch):
    written, write = [], planning.write_reader
    monkeypatch.setattr(planning, "write_reader", lambda *args: written.append(write(*args)) or written[-1])
    op = planning.operation(lambda plan, x, _: copy(plan, plan.empty(x.shape, x.element), x), "copied")
    x, odd = torch.arange(3.0).to("keel"), object()
    for extra in (odd, odd, odd, 1, 1, odd):
        assert op(x, extra).tolist() == [0, 1, 2]
    assert [reader is not None for reader in written] == [False, True]
