"""Loads the ops when the device is first used. They would be most of the import's time."""

import threading

import torch

from torch_keel import ops
from torch_keel.bridge import registry
from torch_keel.frontend import dispatcher
from torch_keel.runtime import interrupts

_lock = threading.RLock()
_loaded = False


@dispatcher.untraced
def load_ops() -> None:
    """No tensor can be made on the device without a kernel, so none exists before this has run."""
    global _loaded
    if _loaded:
        return
    interrupts.install()
    interrupts.locks.append(_lock)  # an import that Ctrl-C cut short would register its ops twice
    try:
        with _lock, torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            if not _loaded:
                ops.import_all()
                dispatcher.implement(registry.OPS, "PrivateUse1")
                dispatcher.implement(registry.AUTOGRAD_OPS, "AutogradPrivateUse1")
                _loaded = True
    finally:
        interrupts.locks.remove(_lock)
    interrupts.deliver()
