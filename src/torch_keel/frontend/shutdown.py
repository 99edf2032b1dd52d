"""A global object's ``__del__`` may use a tensor while Python shuts down, and PyTorch is not ready for that.

It takes Python kernels away at exit. It imports a class when ``torch.ops`` first meets each kind of number, which by
then fails. And it stops keeping a tensor's Python object alive for C++, and aborts if a kernel's result is let go.
"""

import atexit
import ctypes
import sys
import weakref
from types import FrameType

import torch

from torch_keel.frontend import dispatcher


def _keep_kernels() -> None:
    for library in dispatcher.libraries:
        for reference in weakref.getweakrefs(library):
            if isinstance(reference.__callback__, weakref.finalize):
                reference.__callback__.atexit = False


def _show_each_kind_of_number() -> None:
    aten, x = torch.ops.aten, torch.ones(1, 1, device="cpu")
    aten.sum.dim_IntList(x, [0], False)
    aten.layer_norm.default(aten.add.Scalar(x, 1.0), [1], None, None, 1.0)


def _keep_results() -> None:
    # Taken now, since this module's globals will be cleared.
    is_finalizing, holders = sys.is_finalizing, (torch.Tensor, tuple, list)
    keep = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("Py_IncRef", ctypes.pythonapi))

    def on_event(frame: FrameType, event: str, result: object) -> None:
        if event == "return" and is_finalizing() and isinstance(result, holders):
            keep(result)

    if sys.getprofile() is None:
        sys.setprofile(on_event)


def _prepare() -> None:
    _keep_kernels()
    _show_each_kind_of_number()
    _keep_results()


def install() -> None:
    atexit.register(_prepare)  # after `weakref` has registered its own, so that this runs first
