"""Runs kernels on the real driver as if it had other features, beside the device that the other tests use."""

from contextlib import closing, contextmanager
from dataclasses import replace

from torch_keel.drivers.limits import limits_of
from torch_keel.drivers.vulkan.backend import VULKAN
from torch_keel.runtime import devices
from torch_keel.runtime.trust.bench import Bench


@contextmanager
def bench(without=(), traits=(), backend=VULKAN):
    adapter = devices.adapters()[0].without(["timestamps", *without], "a test")
    adapter = replace(adapter, traits=adapter.traits.union(traits))
    with closing(backend.open(adapter, b"")) as driver:
        yield Bench(driver, limits_of(adapter), backend)
