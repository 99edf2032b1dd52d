"""Each file here changes one thing inside PyTorch, and begins with the reason.

A patch leaves the behaviour and the speed of CPU tensors alone. `traced_interpolate` is not in the list below: only
compiling needs it, so it is installed then.
"""

import importlib

AT_IMPORT = (
    "accelerator",
    "autocast_cache",
    "backward",
    "compiled_generation",
    "compiler",
    "data_parallel",
    "dlpack",
    "file_writer",
    "flex_attention",
    "generator",
    "grad_scaler",
    "hub_kernels",
    "jagged_attention",
    "jpeg",
    "lazy_bits",
    "lazy_clone",
    "lazy_modules",
    "library_autocast",
    "nested_encoder",
    "optimizers",
    "pinned_factories",  # first, since it watches PyTorch's own `_pin_memory`
    "pinned_memory",
    "printing",
    "process_group",
    "record_stream",
    "safetensors_device",
    "shallow_copy",
    "sharing",
    "storage",
    "stream_and_event",
    "torch_profiler",
    "vision_autocast",
)


def install() -> None:
    for name in AT_IMPORT:
        importlib.import_module(f"{__name__}.{name}").install()
