"""Turns the IR into WGSL."""

from torch_keel.lang.wgsl.emitter import to_wgsl

__all__ = ["to_wgsl"]
