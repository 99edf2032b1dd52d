"""Keel: a PyTorch device for any Vulkan GPU.

Importing this package adds the device ``"keel"`` and the module ``torch.keel``. It opens no device.
"""

from torch_keel.frontend.registration import register as _register

__version__ = "0.1.0"

_register()
