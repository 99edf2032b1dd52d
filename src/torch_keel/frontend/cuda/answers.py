"""What code is told when it asks "is this CUDA?". The answer depends on who asks.

A program asks in order to choose between the GPU and the CPU, so it is told yes. PyTorch asks in order to call into
CUDA's libraries, which would fail, so it is told no. So are a few libraries that have both CUDA binaries and plain
PyTorch code, since a no makes them choose the latter. The asker is the module whose line asks, read from the stack.

The question has several forms: ``torch.cuda.is_available()`` and its kin, ``x.is_cuda``, and comparing
``x.device.type`` with ``"cuda"``. For the last, a program gets a special string, `AlsoCuda`.
"""

import codecs
import ctypes
import gc
import sys
from types import ModuleType
from typing import Any

import torch

from torch_keel.frontend import NAME, api
from torch_keel.frontend.import_hook import when_imported
from torch_keel.frontend.wrapping import replace

_TOLD_NO = ("torch.", "torch_keel.", "bitsandbytes.", "optimum.quanto.")
# These parts of PyTorch ask on a program's behalf: Dynamo for the code that it traces, and the others for their caller.
_GO_BETWEENS = ("torch._dynamo.variables.", "torch.nn.utils.rnn.", "torch.distributed.run.")
_real_type = torch.device.type


def is_told_yes(module: str) -> bool:
    return not f"{module}.".startswith(_TOLD_NO)


def asking_module() -> str:
    """The module that called this function's caller."""
    return sys._getframe(2).f_globals.get("__name__", "")


def _answer(module: str) -> bool:
    return is_told_yes(module) or f"{module}.".startswith(_GO_BETWEENS)


def _is_available() -> bool:
    return _answer(asking_module()) and api.is_available()


def _is_initialized() -> bool:
    return _answer(asking_module()) and api.is_initialized()


def _is_nccl_available() -> bool:
    return _answer(asking_module()) and torch.distributed.is_gloo_available()


def _is_cuda(tensor: torch.Tensor) -> bool:
    return tensor.device.type == NAME and _answer(asking_module())


class AlsoCuda(str):
    """The string ``"keel"``, which also passes for ``"cuda"`` with code that is told yes.

    A program may hand it on to PyTorch, so each comparison looks at who is asking. A string can have only one hash:
    where this passes for ``"cuda"``, a set or a dict finds it under that name, and not under ``"keel"``.
    """

    @staticmethod
    def _names(asker: str) -> tuple[str, ...]:
        # Any part of Dynamo may compare two strings for the code that it traces.
        return ("cuda", NAME) if _answer(asker) or asker.startswith("torch._dynamo.") else (NAME,)

    def __hash__(self) -> int:
        return hash(self._names(asking_module())[0])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, str) and str(other) in self._names(asking_module())

    def __ne__(self, other: object) -> bool:
        return not (isinstance(other, str) and str(other) in self._names(asking_module()))

    def __contains__(self, part: Any) -> bool:
        return any(part in name for name in self._names(asking_module()))

    def startswith(self, *args: Any) -> bool:  # type: ignore[override]
        return any(name.startswith(*args) for name in self._names(asking_module()))

    def __deepcopy__(self, memo: object) -> "AlsoCuda":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # A checkpoint must open without Keel, so it gets a plain string. torch.load does not allow a call of str, but
        # it does allow codecs.encode, and rot13 undoes itself.
        return codecs.encode, (codecs.encode(NAME, "rot13"), "rot13")


ALSO_CUDA = AlsoCuda(NAME)


def type_for(module: str, device: torch.device) -> str:
    real = _real_type.__get__(device)  # type: ignore[attr-defined]
    return ALSO_CUDA if real == NAME and is_told_yes(module) else real


def device_type(device: torch.device) -> str:
    return type_for(asking_module(), device)


def _teach_yaml(yaml: ModuleType) -> None:
    """Scripts write their device into a record of the run, and PyYAML refuses a subclass of ``str``."""
    for writer in (yaml.representer.SafeRepresenter, yaml.representer.Representer):
        writer.add_representer(AlsoCuda, lambda dumper, _: dumper.represent_str(NAME))


def install() -> None:
    when_imported("yaml", _teach_yaml)
    replace(torch.cuda, "is_available", _is_available)
    replace(torch.cuda, "is_initialized", _is_initialized)
    if torch.distributed.is_available():
        replace(torch.distributed, "is_nccl_available", _is_nccl_available)
    torch.Tensor.is_cuda = property(_is_cuda, doc=torch.Tensor.is_cuda.__doc__)  # type: ignore[assignment]
    # torch.device is a C type, which refuses setattr. A subclass would not help, since C++ makes each tensor's device.
    # So the property goes straight into the dict behind the type's read-only view, and Python is told of the change.
    (attributes,) = gc.get_referents(vars(torch.device))
    attributes["type"] = property(device_type)
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(torch.device))
