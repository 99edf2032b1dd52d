"""Builds the kernels of large models with the real compilers of Intel and AMD, and reports what spills."""
