"""What ``keel bench`` times, in plain PyTorch.

Imports in here are relative and stay in here, so that the process that times CUDA can load this without Keel.
"""
