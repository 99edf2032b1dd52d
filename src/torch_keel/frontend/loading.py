"""Loads the ops when the device is first used. They would be most of the import's time."""

import threading

import torch

from torch_keel import ops
from torch_keel.bridge import registry, tensors
from torch_keel.frontend import dispatcher, native_views, shutdown, signals
from torch_keel.runtime import shelter

_lock = threading.RLock()
_watches_signals = _loaded = False


@registry.untraced
def load_ops() -> None:
    """No tensor can be made on the device without a kernel, so none exists before this has run."""
    if not _loaded:
        shelter.call(_lock, _load)  # an import that an exception cut short would register its ops twice


def _load() -> None:
    global _loaded, _watches_signals
    if not _watches_signals:
        _watches_signals = True
        signals.install()
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        if not _loaded:
            ops.import_all()
            dispatcher.implement(registry.OPS, "PrivateUse1")
            dispatcher.implement(registry.AUTOGRAD_OPS, "AutogradPrivateUse1")
            for layout, kernels in registry.LAYOUT_OPS.items():
                dispatcher.implement(kernels, f"{layout}PrivateUse1")
            native_views.install(tensors.METADATA_OPS)
            shutdown.install()
            _loaded = True
