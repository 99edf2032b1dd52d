"""Between PyTorch and plans: tensors over storages, and ops from planners. Internal."""
