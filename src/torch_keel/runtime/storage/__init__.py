"""Storages, the blocks that hold them, and the numbers by which tensors find them."""
