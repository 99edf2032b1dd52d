"""Layers and losses: what `torch.nn` calls."""
