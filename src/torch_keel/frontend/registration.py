"""Makes ``"keel"`` a PyTorch device."""

import gc
import sys

import torch

from torch_keel.frontend import NAME, dispatcher, requirements


def register() -> None:
    # The many small objects made here would set off a collection over all of PyTorch's: a third of the import's time.
    collecting = gc.isenabled()
    gc.disable()
    try:
        _register()
    finally:
        if not gc.get_freeze_count():  # these two move them all to the oldest generation without a look at any
            gc.freeze()
            gc.unfreeze()
        if collecting:
            gc.enable()


def _register() -> None:
    requirements.check()
    torch.utils.rename_privateuse1_backend(NAME)

    # These are imported late: they need the device's name, and a PyTorch that has passed the check.
    from torch_keel.frontend import guard

    guard.install()

    from torch_keel.bridge import registry
    from torch_keel.frontend import api, autocast, collectives, fallback, patches
    from torch_keel.frontend.cuda import inheritance

    torch._register_device_module(NAME, api)
    sys.modules[f"torch.{NAME}.amp"] = api.amp
    torch.utils.generate_methods_for_privateuse1_backend()

    dispatcher.catch_all(fallback.catch_all, "PrivateUse1")
    for layout in ("Sparse", "SparseCsr", "Quantized", "NestedTensor"):
        dispatcher.catch_all(fallback.refuse_layout, f"{layout}PrivateUse1")
    registry.set_fallback(fallback.run_on_cpu)
    autocast.install()
    collectives.install()
    patches.install()
    if inheritance.inherited():
        api.emulate_cuda()
