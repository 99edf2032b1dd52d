import sys

import pytest
import torch

from torch_keel.frontend import native_views, requirements


@pytest.mark.skipif(requirements.release() > native_views._NEWEST_CHECKED, reason="views are made in Python here")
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
