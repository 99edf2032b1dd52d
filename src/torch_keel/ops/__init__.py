"""ATen ops as plans, a file for each family. Internal."""

import importlib
import pkgutil


def import_all() -> None:
    """Fills the tables in `registry`."""
    for module in pkgutil.walk_packages(__path__, f"{__name__}."):
        importlib.import_module(module.name)
