"""Dense linear algebra on batches of matrices.

Each factorisation is one kernel, written for a `Team`, and runs in three ways: an invocation keeps a tiny matrix in
registers, a few keep a small one in shared memory, or a workgroup works on a narrow panel where it lies. Larger
matrices are cut into such panels, with the matmul between them.
"""
