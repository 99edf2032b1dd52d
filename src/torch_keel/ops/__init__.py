"""ATen ops as plans, a file for each family. Internal. Importing this fills the tables in `registry`."""

import importlib
import pkgutil

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)
