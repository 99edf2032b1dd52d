"""Kernels that move elements to places that come from data or from a list."""
