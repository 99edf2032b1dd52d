"""Runs kernels on the real driver as if it had other features, beside the device that the other tests use."""

from contextlib import closing, contextmanager
from dataclasses import replace

import pytest

from torch_keel.drivers.limits import limits_of
from torch_keel.runtime import devices
from torch_keel.runtime.trust.bench import Bench


@contextmanager
def bench(without=(), traits=(), backend=None):
    """A `backend` is a variant of Vulkan's."""
    adapter = devices.adapters()[0]
    if backend and adapter.api != "Vulkan":
        pytest.skip("it is about Vulkan")
    backend = backend or devices.backend_of(adapter.api)
    adapter = adapter.without(["timestamps", *without], "a test")
    adapter = replace(adapter, traits=adapter.traits.union(traits))
    with closing(backend.open(adapter, b"")) as driver:
        yield Bench(driver, limits_of(adapter), backend)
