"""Plain ``torch.compile`` hands every graph to Inductor, which has no code generator for Keel. A graph that uses a Keel
tensor goes to Keel's back end instead, which is also registered as ``backend="keel"``. Dynamo is told to
leave Keel's own code alone, as it does PyTorch's, and to see generators and ``is_cuda`` as eager mode does.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from torch_keel.frontend import NAME, api, loading, names
from torch_keel.frontend.import_hook import when_imported
from torch_keel.frontend.patches.generator import Generator
from torch_keel.frontend.wrapping import around

_NOT_TRACED = (
    "frontend.api",
    "frontend.guard",
    "ops",
    "bridge",
    "kernels",
    "runtime",
    "plans",
    "drivers",
    "lang",
    "settings",
    "warn",
)


def _backend(module: Any, examples: Any, **options: Any) -> Any:
    loading.load_ops()
    from torch_keel.compile.backend import keel
    from torch_keel.frontend.patches import traced_interpolate

    traced_interpolate.install()
    return keel(module, examples, **options)


def _uses_keel(module: Any, examples: Any) -> bool:
    graphs = [each.graph for each in module.modules() if isinstance(each, torch.fx.GraphModule)]
    made = [node.meta.get("example_value", node.meta.get("val")) for graph in graphs for node in graph.nodes]
    values = torch.utils._pytree.tree_leaves([examples, made])
    return any(isinstance(x, torch.Tensor) and x.device.type == NAME for x in values)


def _by_device(original: Callable[..., Any], wrapper: Any, module: Any, examples: Any, **options: Any) -> Any:
    return (
        _backend(module, examples) if _uses_keel(module, examples) else original(wrapper, module, examples, **options)
    )


def _variable(original: Callable[..., Any], builder: Any, value: Any) -> Any:
    # Dynamo knows a generator by its exact type, and would hand ops a fake one in place of a subclass.
    return builder.wrap_user_defined(value) if type(value) is Generator else original(builder, value)


def _is_cuda(original: Callable[..., Any], tensor: Any, tracer: Any) -> Any:
    # Where "cuda" means Keel, a tensor plays along for all but PyTorch's own code. Dynamo does not ask it.
    plays_along = "cuda" in names.TYPES and tracer.f_globals.get("__name__", "").partition(".")[0] != "torch"
    if plays_along and names.means_keel(tensor.device):
        return torch._dynamo.variables.ConstantVariable.create(True)
    return original(tensor, tracer)


def _register(dynamo: ModuleType) -> None:
    around(dynamo.variables.TensorVariable, "method_attr_is_cuda")(_is_cuda)
    around(dynamo.variables.builder.VariableBuilder, "_wrap")(_variable)
    dynamo.register_backend(_backend, name=NAME)
    for name in _NOT_TRACED:
        dynamo.trace_rules.add(f"torch_keel.{name}")
    for question in (api.is_available, api.device_count, api.is_bf16_supported):
        dynamo.assume_constant_result(question)


def install() -> None:
    around(torch._TorchCompileInductorWrapper, "__call__")(_by_device)
    when_imported("torch._dynamo", _register)
