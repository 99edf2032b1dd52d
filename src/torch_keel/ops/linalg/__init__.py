"""`torch.linalg`, but for general eigenvalues and LDL. Results have the CPU's layouts, pivots and `info`."""
