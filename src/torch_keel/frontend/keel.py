"""The module that PyTorch knows as ``torch.keel``: the calls in `api`, and the switch that points CUDA's at them.

Dynamo takes the last part of this module's name for the name of the device.
"""

from torch_keel.frontend import api as _api
from torch_keel.frontend.api import *  # noqa: F403
from torch_keel.frontend.cuda.emulation import emulate_cuda
from torch_keel.frontend.loading import load_ops as _load_ops
from torch_keel.runtime import devices as _devices

__all__ = ["emulate_cuda"]
__all__ += _api.__all__

# PyTorch looks for these by name. Without `_initialized`, activation checkpointing does not save the device's random
# state, and dropout gives wrong gradients.
_lazy_init = _load_ops
_initialized = True
_is_in_bad_fork = _devices.in_bad_fork
