"""Storages, memory, the stream, slicing and recovery. Internal. It knows nothing of PyTorch."""
