"""Gives code under ``torch.compile`` the answers that `answers` gives in eager mode.

Dynamo does not run a line such as ``x.is_cuda``: it works out the value itself. So it has to be taught each form of the
question, and to take the module that it is tracing as the asker.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from torch_keel.frontend import names
from torch_keel.frontend.cuda import answers, functions
from torch_keel.frontend.import_hook import when_imported
from torch_keel.frontend.patches import compiler
from torch_keel.frontend.wrapping import around

_QUESTIONS = (
    *(f"torch.cuda.{name}" for name in compiler.QUESTIONS),
    "torch.cuda.get_device_capability",
    "torch.cuda.is_current_stream_capturing",
    "torch.cuda.is_tf32_supported",
    "torch.cuda.is_initialized",
    "torch.distributed.is_nccl_available",
    "torch.get_autocast_dtype",
    "torch.get_autocast_gpu_dtype",
    "torch.is_autocast_enabled",
    f"{__name__}._type_for_traced_caller",
)


def _module(tracer: Any) -> str:
    return tracer.f_globals.get("__name__", "")


def _is_cuda(original: Callable[..., Any], tensor: Any, tracer: Any) -> Any:
    if names.means_keel(tensor.device) and answers.is_told_yes(_module(tracer)):
        return torch._dynamo.variables.ConstantVariable.create(True)
    return original(tensor, tracer)


def _attribute(original: Callable[..., Any], constant: Any, tracer: Any, name: str) -> Any:
    """In older releases, Dynamo reads ``device.type`` for the code that it traces."""
    if isinstance(constant.value, torch.device) and name == "type":
        return answers.type_for(_module(tracer), constant.value)
    return original(constant, tracer, name)


def _traced_type(device: torch.device) -> str:
    """Later releases trace into the property. They are given this, since they cannot trace a look at the stack."""
    return _type_for_traced_caller(device)


def _type_for_traced_caller(device: torch.device) -> str:
    tracer = torch._dynamo.symbolic_convert.InstructionTranslator.current_tx().output.current_tx
    return answers.type_for(_module(tracer.parent), device)


def _hash(original: Callable[..., Any], constant: Any, tracer: Any) -> Any:
    """Some releases hash a constant as its built-in base class would."""
    return original(type(constant)("cuda") if constant.value is answers.ALSO_CUDA else constant, tracer)


def _input(original: Callable[..., Any], builder: Any, value: Any) -> Any:
    """A compiled function that was handed a device's type is good for as long as it is handed that very object."""
    if value is not answers.ALSO_CUDA:
        return original(builder, value)
    builder.install_guards(torch._dynamo.guards.GuardBuilder.ID_MATCH)
    return torch._dynamo.variables.ConstantVariable.create(value)


def _teach(dynamo: ModuleType) -> None:
    around(dynamo.variables.TensorVariable, "method_attr_is_cuda")(_is_cuda)
    around(dynamo.variables.ConstantVariable, "const_getattr")(_attribute)
    for name in {"hash_impl", "tp_hash_impl"} & vars(dynamo.variables.ConstantVariable).keys():  # by release
        around(dynamo.variables.ConstantVariable, name)(_hash)
    around(dynamo.variables.builder.VariableBuilder, "_wrap")(_input)
    # Where Dynamo would trace one of these two, it traces the function that this attribute names.
    answers.asking_module._torchdynamo_inline = lambda: "torch._dynamo.variables"  # type: ignore[attr-defined]
    answers.device_type._torchdynamo_inline = _traced_type  # type: ignore[attr-defined]
    dynamo.utils.common_constant_types.update((answers.AlsoCuda, functions.Properties))
    compiler.answer_while_tracing(dynamo, _QUESTIONS)
    # A guard on this would be checked by PyTorch, which is told no, and so would never hold.
    dynamo.variables.torch.constant_fold_functions_need_guards.pop(torch.cuda.is_initialized, None)


def install() -> None:
    when_imported("torch._dynamo", _teach)
