"""Runs the kernels that users write in `torch_keel.language`, as ops. Internal."""
