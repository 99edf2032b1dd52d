"""Gives Keel's warnings the file and line of the user's code."""

import sys
import warnings
from types import FrameType

# What can lie between a user's line and Keel. Generated code, such as a traced graph, has no module's name at all.
_NOT_THE_USERS = sys.stdlib_module_names | {"torch", "torch_keel", ""}


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__") or "").partition(".")[0]


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warns at the nearest caller outside Keel, PyTorch and Python's own library.

    A fixed ``stacklevel`` cannot do that, since the number of frames depends on how the op was reached.
    """
    frame = sys._getframe()
    while frame.f_back is not None and _package(frame) in _NOT_THE_USERS:
        frame = frame.f_back
    module = frame.f_globals
    shown = module.setdefault("__warningregistry__", {})
    warnings.warn_explicit(
        message, category, frame.f_code.co_filename, frame.f_lineno, module.get("__name__", ""), shown
    )
