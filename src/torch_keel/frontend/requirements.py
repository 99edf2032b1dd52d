"""Refuses, at import, a PyTorch that lacks something Keel is built on."""

from operator import attrgetter

import torch

from torch_keel.frontend import NAME

OLDEST = (2, 11)

# Mostly private, so any release may drop one. Finding that out halfway through registration could crash.
NEEDED = (
    "_C._acc.DeviceGuard",
    "_C._acc.PrivateUse1Hooks",
    "_C._acc.register_python_privateuseone_device_guard",
    "_C._acc.register_python_privateuseone_hook",
    "_C._are_functorch_transforms_active",
    "_C._AutoDispatchBelowADInplaceOrView",
    "_C._AutoDispatchBelowAutograd",
    "_C._construct_storage_from_data_pointer",
    "_C._DisableAutocast",
    "_C._DisableTorchDispatch",
    "_C._dispatch_get_registrations_for_dispatch_key",
    "_C._dispatch_has_kernel",
    "_C._dispatch_keys",
    "_C._dynamo.eval_frame._FrameAction",
    "_C._dynamo.eval_frame._FrameExecStrategy",
    "_C._dynamo.eval_frame.set_code_exec_strategy",
    "_C._dynamo.guards.TensorGuards",
    "_C._ExcludeDispatchKeyGuard",
    "_C._from_dlpack",
    "_C._get_deterministic_algorithms",
    "_C._get_flash_sdp_enabled",
    "_C._get_fp32_precision_getter",
    "_C._has_storage",
    "_C._increment_version",
    "_C._is_torch_function_enabled",
    "_C._len_torch_dispatch_stack",
    "_C._set_conj",
    "_C._set_neg",
    "_C._should_allow_numbers_as_tensors",
    "_C.StorageBase._set_from_file",
    "_register_device_module",
    "autograd.graph._engine_run_backward",
    "library._impls",
    "library.get_kernel",
    "Tensor._make_wrapper_subclass",
)


def _has(path: str) -> bool:
    try:
        attrgetter(path)(torch)
    except AttributeError:
        return False
    return True


def release() -> tuple[int, ...]:
    return tuple(int(part) for part in str(torch.__version__).split(".")[:2])


def check() -> None:
    version = str(torch.__version__)
    if release() < OLDEST:
        raise ImportError(
            f"Keel needs PyTorch {OLDEST[0]}.{OLDEST[1]} or later, and this is {version}. "
            "Run: pip install --upgrade torch"
        )
    if missing := [f"torch.{path}" for path in NEEDED if not _has(path)]:
        raise ImportError(
            f"Keel cannot run on PyTorch {version}, which lacks {', '.join(missing)}. "
            "Upgrade torch-keel, or run: pip install torch==2.13.0"
        )
    owner = torch._C._get_privateuse1_backend_name()
    if owner not in ("privateuseone", NAME):
        raise ImportError(
            f"PyTorch has room for one added device in a process, and {owner!r} has taken it. "
            "If its package loads by itself, set TORCH_DEVICE_BACKEND_AUTOLOAD=0."
        )
