"""What needs a real CUDA device says so, instead of failing somewhere deep inside it."""

from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn

from torch_keel.frontend.cuda import functions
from torch_keel.frontend.import_hook import when_imported
from torch_keel.frontend.wrapping import around, replace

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


def refuse(what: str, remedy: str = _PLAIN) -> NoReturn:
    raise NotImplementedError(f"{what} cannot run on Keel, which takes the place of CUDA here. {remedy}")


def refusal(what: str, remedy: str = _PLAIN) -> Callable[..., NoReturn]:
    return lambda *args, **kwargs: refuse(what, remedy)


def _refuse_triton(module: ModuleType) -> None:
    replace(module.JITFunction, "run", refusal("Triton kernels"))


def _load(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    sources = args[1] if len(args) > 1 else kwargs.get("sources", ())
    files = [sources] if isinstance(sources, str) else sources
    if kwargs.get("with_cuda") or any(str(file).endswith((".cu", ".cuh")) for file in files):
        refuse("CUDA extensions")
    return original(*args, **kwargs)


def _load_inline(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("with_cuda") or kwargs.get("cuda_sources") or any(args[2:3]):
        refuse("CUDA extensions")
    return original(*args, **kwargs)


def _refuse_extensions(module: ModuleType) -> None:
    around(module, "load")(_load)
    around(module, "load_inline")(_load_inline)
    replace(module, "CUDAExtension", refusal("CUDA extensions"))


def install() -> None:
    for remedy, names in _REMEDIES.items():
        for name in names.split():
            functions.put(name, refusal(f"torch.cuda's {name}", remedy))
    when_imported("triton.runtime.jit", _refuse_triton)
    when_imported("torch.utils.cpp_extension", _refuse_extensions)
