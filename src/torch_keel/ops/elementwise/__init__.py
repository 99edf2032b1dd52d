"""Elementwise ops, each one expression: see `definitions`."""
