"""A program that asks whether it is on CUDA is told yes.

PyTorch itself is told no, since it would take a yes as leave to call into CUDA's libraries.
"""

import codecs
import ctypes
import gc
import sys
from collections.abc import Callable
from typing import Any

import torch

from torch_keel.frontend import NAME, api
from torch_keel.frontend.import_hook import when_imported
from torch_keel.frontend.wrapping import around

# These only pass the question on: Dynamo for the code that it traces, PackedSequence and torchrun for their callers.
_GO_BETWEENS = ("torch._dynamo.variables", "torch.nn.utils.rnn", "torch.distributed.run")
_real_type = torch.device.type


def _asker() -> str:
    """The module of the caller's caller."""
    return sys._getframe(2).f_globals.get("__name__", "")


def _is_pytorch(module: str) -> bool:
    return module.partition(".")[0] == "torch" and not module.startswith(_GO_BETWEENS)


def is_available() -> bool:
    return not _is_pytorch(_asker()) and api.is_available()


def is_initialized() -> bool:
    return not _is_pytorch(_asker()) and api.is_initialized()


def is_nccl_available() -> bool:
    return not _is_pytorch(_asker()) and torch.distributed.is_gloo_available()


def _is_cuda(tensor: torch.Tensor) -> bool:
    return tensor.device.type == NAME and not _is_pytorch(_asker())


class _AlsoCuda(str):
    """``"keel"``, but equal to ``"cuda"`` too, except once it has been handed to PyTorch."""

    __hash__ = str.__hash__

    def _equals(self, other: object, asker: str) -> bool:
        return isinstance(other, str) and (str(other) == NAME or (str(other) == "cuda" and not _is_pytorch(asker)))

    def __eq__(self, other: object) -> bool:
        return self._equals(other, _asker())

    def __ne__(self, other: object) -> bool:
        return not self._equals(other, _asker())

    def __reduce__(self) -> tuple[Any, ...]:
        # A checkpoint gets a plain string, by the only call returning one that torch.load allows.
        return codecs.encode, (codecs.encode(NAME, "rot13"), "rot13")


_ALSO_CUDA = _AlsoCuda(NAME)


def _type(device: torch.device) -> str:
    real = _real_type.__get__(device)  # type: ignore[attr-defined]
    return _ALSO_CUDA if real == NAME and _asker().partition(".")[0] not in ("torch", "torch_keel") else real


def _teach_dynamo(dynamo: Any) -> None:
    """It cannot trace a subclass of ``str``, so a function that is handed ours is compiled for plain ``"cuda"``."""

    @around(dynamo.variables.builder.VariableBuilder, "_wrap")
    def _(original: Callable[..., Any], builder: Any, value: Any) -> Any:
        if value is not _ALSO_CUDA:
            return original(builder, value)
        builder.install_guards(dynamo.guards.GuardBuilder.ID_MATCH)
        return dynamo.variables.ConstantVariable.create("cuda")


def _teach_yaml(yaml: Any) -> None:
    """It goes by exact types, and scripts write their device into a record of the run."""
    for writer in (yaml.representer.SafeRepresenter, yaml.representer.Representer):
        writer.add_representer(_AlsoCuda, lambda dumper, _: dumper.represent_str(NAME))


def install() -> None:
    when_imported("yaml", _teach_yaml)
    when_imported("torch._dynamo", _teach_dynamo)
    torch.cuda.is_available, torch.cuda.is_initialized = is_available, is_initialized
    torch.distributed.is_nccl_available = is_nccl_available
    torch.Tensor.is_cuda = property(_is_cuda)  # type: ignore[assignment]
    # A C type takes no setattr and cannot be stood in for here, since tensors make their own devices.
    (attributes,) = gc.get_referents(vars(torch.device))
    attributes["type"] = property(_type)
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(torch.device))
