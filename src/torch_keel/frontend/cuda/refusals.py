"""What needs a real CUDA device says so, instead of failing somewhere deep inside it."""

import itertools
from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn

import torch

from torch_keel.frontend.cuda.functions import MODULES
from torch_keel.frontend.import_hook import when_imported
from torch_keel.frontend.wrapping import around

_PLAIN = "Use the plain PyTorch version of this code; most libraries have a switch for it."
# Names in torch.cuda, by what to do instead.
_REMEDIES = {
    "Vulkan does not report it. torch.keel.profile() shows how busy the GPU is.": (
        "utilization memory_usage temperature power_draw clock_rate list_gpu_processes"
    ),
    "It belongs to CUDA's allocator. torch.cuda.memory_stats() and memory_summary() work.": (
        "memory_snapshot memory_stats_as_nested_dict host_memory_stats host_memory_stats_as_nested_dict use_mem_pool "
        "_record_memory_history _snapshot _dump_snapshot caching_allocator_alloc change_current_allocator"
    ),
    _PLAIN: "current_blas_handle current_solver_handle get_stream_from_external",
}


def _refusal(what: str, remedy: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(f"{what} cannot run on Keel, which stands in for CUDA here. {remedy}")

    return refuse


def _refuse_triton(module: ModuleType) -> None:
    module.JITFunction.run = _refusal("Triton kernels", _PLAIN)


def _refuse_extensions(module: ModuleType) -> None:
    refuse = _refusal("CUDA extensions", _PLAIN)

    def unless_cuda(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        sources = args[1] if len(args) > 1 else kwargs.get("sources", ())
        files = [sources] if isinstance(sources, str) else sources
        if kwargs.get("with_cuda") or any(str(file).endswith((".cu", ".cuh")) for file in files):
            refuse()
        return original(*args, **kwargs)

    def unless_inline_cuda(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("with_cuda") or kwargs.get("cuda_sources") or any(args[2:3]):
            refuse()
        return original(*args, **kwargs)

    around(module, "load")(unless_cuda)
    around(module, "load_inline")(unless_inline_cuda)
    module.CUDAExtension = refuse  # type: ignore[attr-defined]


def install() -> None:
    refuse_graphs = _refusal("CUDA graphs", "Use torch.compile, which records and replays in the same way.")
    torch.cuda.CUDAGraph.__new__ = refuse_graphs  # type: ignore[method-assign]
    torch.cuda.make_graphed_callables = torch.cuda.graph_pool_handle = refuse_graphs
    for remedy, names in _REMEDIES.items():
        for name, module in itertools.product(names.split(), MODULES):
            if hasattr(module, name):
                around(module, name)(_refusal(f"{module.__name__}.{name}", remedy))
    when_imported("triton.runtime.jit", _refuse_triton)
    when_imported("torch.utils.cpp_extension", _refuse_extensions)
