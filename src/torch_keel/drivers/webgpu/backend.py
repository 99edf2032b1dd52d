"""WebGPU as a back end."""

from torch_keel.drivers.interface import Backend
from torch_keel.drivers.webgpu.driver import Driver, survey
from torch_keel.lang.wgsl import to_wgsl

WEBGPU = Backend(survey, Driver, to_wgsl)
