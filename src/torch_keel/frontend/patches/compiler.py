"""Plain ``torch.compile`` hands every graph to Inductor, which has no code generator for Keel. A graph that uses a Keel
tensor goes to Keel's back end instead, which is also registered as ``backend="keel"``.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from torch_keel.frontend import NAME
from torch_keel.frontend.import_hook import when_imported
from torch_keel.frontend.wrapping import around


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


def _register(dynamo: ModuleType) -> None:
    dynamo.register_backend(_backend, name=NAME)


def install() -> None:
    around(torch._TorchCompileInductorWrapper, "__call__")(_by_device)
    when_imported("torch._dynamo", _register)
