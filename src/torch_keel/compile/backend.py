"""From Dynamo's graph, through AOTAutograd, to functions for the forward and the backward pass."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch._dynamo.backends.common import aot_autograd
from torch._guards import TracingContext
from torch.fx import GraphModule

from torch_keel.compile.graph import Graph
from torch_keel.compile.saved import partition


def _compile(module: GraphModule, _examples: Any, backward: bool) -> Callable[[list[Any]], Any]:
    if (context := TracingContext.try_get()) and context.fw_metadata:
        # No saved tensor is overwritten here. If one might be, PyTorch would refuse a later `retain_graph`.
        context.fw_metadata.bw_donated_idxs = []
    graph = Graph(module, backward)

    def run(inputs: list[Any]) -> Any:
        return graph.run(inputs)

    run._boxed_call = True  # type: ignore[attr-defined]  # the list is handed over, so its tensors can die early
    return run


def keel(module: GraphModule, examples: Sequence[Any], **_inductor_options: Any) -> Callable[..., Any]:
    compiler = aot_autograd(
        fw_compiler=functools.partial(_compile, backward=False),
        bw_compiler=functools.partial(_compile, backward=True),
        partition_fn=partition,
        keep_inference_input_mutations=True,
    )
    return compiler(module, examples)
