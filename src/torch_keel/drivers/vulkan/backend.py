"""Vulkan as a back end."""

from torch_keel.drivers.interface import Backend
from torch_keel.drivers.vulkan.driver import Driver
from torch_keel.drivers.vulkan.instance import survey
from torch_keel.lang.spirv import to_spirv

VULKAN = Backend(survey, Driver, to_spirv)
