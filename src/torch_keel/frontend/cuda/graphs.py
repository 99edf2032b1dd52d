"""Keel's graphs under CUDA's names, with the attributes and options that only CUDA's have."""

from typing import Any

import torch

from torch_keel.frontend import api
from torch_keel.frontend.cuda import functions, refusals

# These serve NVIDIA's tools, or guard against faults that Keel's graphs do not have. They change no result.
_IGNORED = ("enable_annotations", "annotation_config", "check_input_liveness", "num_rng_states")


def _kept(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in _IGNORED}


class CUDAGraph(api.Graph):
    """`install` adds a refusal for each method that hands out or prints CUDA's own objects."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **_kept(options))


class graph(api.graph):
    default_capture_stream = None

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **_kept(options))


def _make_graphed_callables(*args: Any, **options: Any) -> Any:
    return api.make_graphed_callables(*args, **_kept(options))


def install() -> None:
    remedy = "A graph can be captured, replayed and reset, but there is no CUDA graph behind it."
    for name in dir(torch.cuda.CUDAGraph):
        if not name.startswith("_") and not hasattr(CUDAGraph, name):
            setattr(CUDAGraph, name, refusals.refusal(f"CUDAGraph.{name}", remedy))
    functions.put("CUDAGraph", CUDAGraph)
    functions.put("graph", graph)
    functions.put("make_graphed_callables", _make_graphed_callables)
