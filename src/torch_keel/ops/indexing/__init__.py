"""Ops that take positions from a tensor: gathers, scatters, masks and embeddings."""
