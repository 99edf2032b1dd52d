"""Turns the IR into SPIR-V."""

from torch_keel.lang.spirv.emitter import to_spirv

__all__ = ["to_spirv"]
