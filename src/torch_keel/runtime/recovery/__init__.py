"""Keeping a device usable when its GPU is lost."""
