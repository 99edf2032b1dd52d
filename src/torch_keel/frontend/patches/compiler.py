"""Plain ``torch.compile`` hands every graph to Inductor, which has no code generator for Keel. A graph that uses a Keel
tensor goes to Keel's back end instead, which is also registered as ``backend="keel"``. Dynamo is told to
leave Keel's own code alone, as it does PyTorch's, and to treat a Keel generator as it does any other.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from torch_keel.frontend import NAME, api
from torch_keel.frontend.import_hook import when_imported
from torch_keel.frontend.patches.generator import Generator
from torch_keel.frontend.wrapping import around

_NOT_TRACED = ("frontend.api", "frontend.guard", "ops", "kernels", "runtime", "lang", "vulkan")


def _backend(module: Any, examples: Any, **options: Any) -> Any:
    from torch_keel.compile.backend import keel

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


def _register(dynamo: ModuleType) -> None:
    around(dynamo.variables.builder.VariableBuilder, "_wrap")(_variable)
    dynamo.register_backend(_backend, name=NAME)
    for name in _NOT_TRACED:
        dynamo.trace_rules.add(f"torch_keel.{name}")
    for question in (api.is_available, api.device_count, api.is_bf16_supported):
        dynamo.assume_constant_result(question)


def install() -> None:
    around(torch._TorchCompileInductorWrapper, "__call__")(_by_device)
    when_imported("torch._dynamo", _register)
