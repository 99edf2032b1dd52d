"""Calls every ATen op on Keel tensors, with arguments made from its schema."""
