import contextlib
import warnings

import pytest
import torch

from torch_keel.warn import warn


def ones(*shape):
    return torch.ones(shape).to("keel")


def through_the_standard_library():
    with contextlib.ExitStack() as stack:
        stack.callback(warn, "careful")


CAUSES = {
    "degrees of freedom": lambda: ones(1, 1, 1, 1, 1, 1).var(),
    "torch.uint8 is now deprecated": lambda: ones(2)[ones(2).byte()],
    "was resized": lambda: torch.cumsum(ones(3), 0, out=ones(2)),
    "from a graph": lambda: exec("warn('from a graph')", {"warn": warn}),
}


@pytest.mark.parametrize("message", CAUSES)
def test_a_warning_names_the_users_line(message):
    with pytest.warns(UserWarning, match=message) as caught:
        CAUSES[message]()
    places = {(each.filename, each.lineno) for each in caught if message in str(each.message)}
    assert places == {(__file__, CAUSES[message].__code__.co_firstlineno)}


def test_a_line_warns_once_by_default():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        for _ in range(2):
            through_the_standard_library()
    assert [each.filename for each in caught] == [__file__]
