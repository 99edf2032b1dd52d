"""Sparse tensors. PyTorch keeps their structure, and their indices and values are ordinary tensors on the device."""
