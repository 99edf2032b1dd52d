"""Compares Keel with the CPU on PyTorch's own catalogue of ops, OpInfo: `python -m tools.sweep --help`."""
