"""Picks among a kernel's variants by timing them."""
