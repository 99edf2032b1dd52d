"""Ops that copy, convert, join or rearrange elements."""
