"""Makes ``"keel"`` a PyTorch device."""

import gc
import sys

import torch

from torch_keel.frontend import NAME, requirements


def register() -> None:
    # Registering makes enough objects to start a garbage collection, which would visit all of PyTorch's objects too and
    # add half again to the import's time. So collection is off meanwhile.
    collecting = gc.isenabled()
    gc.disable()
    try:
        _register()
    finally:
        # Freezing and unfreezing moves every object to the oldest generation, so that no collection is due afterwards.
        # A program that has frozen objects itself wants them to stay so.
        if not gc.get_freeze_count():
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
    from torch_keel.frontend import autocast, bits_and_bytes, collectives, dispatcher, fallback, keel, patches
    from torch_keel.frontend.cuda import inheritance, library_ops

    torch._register_device_module(NAME, keel)
    sys.modules[f"torch.{NAME}.amp"] = keel.amp
    torch.utils.generate_methods_for_privateuse1_backend()

    dispatcher.catch_all(library_ops.catch_all, "PrivateUse1")
    for layout in registry.LAYOUT_OPS:
        dispatcher.catch_all(fallback.catch_all_for(layout), f"{layout}PrivateUse1")
    registry.set_fallback(fallback.run_on_cpu)
    autocast.install()
    bits_and_bytes.install()
    collectives.install()
    patches.install()
    if inheritance.inherited():
        keel.emulate_cuda()
