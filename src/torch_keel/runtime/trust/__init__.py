"""Checks of what a driver claims, before Keel first counts on it."""
