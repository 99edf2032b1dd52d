import sys

import pytest
import torch

from torch_keel.frontend import cpp, guard, requirements


@pytest.mark.skipif(requirements.release() > cpp.NEWEST_CHECKED, reason="views are made in Python here")
def test_views_run_no_python_of_keels():
    x, calls = torch.arange(12.0).to("keel"), []
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code))
    try:
        view = x.view(3, 4).t()[1:].unfold(0, 2, 1).as_strided((2,), (5,), 1)
    finally:
        sys.setprofile(None)
    assert calls == [] and view.tolist() == [1, 6]


def test_their_bounds_are_checked():
    x = torch.zeros(12, device="keel")
    with pytest.raises(RuntimeError, match="out of bounds"):
        x.as_strided((3,), (6,))
    with pytest.raises(RuntimeError, match="invalid for input of size 12"):
        x.view(5, 3)


@pytest.mark.skipif(sys.platform == "win32" or requirements.release() > cpp.NEWEST_CHECKED, reason="as above")
def test_a_slice_asks_the_guard_nothing_in_python(monkeypatch):
    x, asked, look_up = torch.arange(4).to("keel"), [], vars(guard._Guard)["type_"].fget
    monkeypatch.setattr(guard._Guard, "type_", property(lambda self: asked.append(self) or look_up(self)))
    assert x[1:3].tolist() == [1, 2] and not asked
