"""Imports Keel as soon as the program has imported PyTorch. A program that never does is left alone."""

import importlib.machinery
import importlib.util
import os
import sys
from types import ModuleType

_HERE = os.path.dirname(os.path.abspath(__file__))


def _run(name: str, folders: list[str]) -> ModuleType | None:
    spec = importlib.machinery.PathFinder.find_spec(name, folders)
    if spec is None or spec.loader is None:
        return None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _import_keel(torch: ModuleType) -> None:
    if importlib.util.find_spec("torch_keel"):  # this may be the Python of another environment
        importlib.import_module("torch_keel")


if __name__ == "sitecustomize":
    sys.path[:] = [folder for folder in sys.path if os.path.abspath(folder) != _HERE]
    if _hook := _run("import_hook", [os.path.dirname(os.path.dirname(_HERE))]):
        _hook.when_imported("torch", _import_keel)
    _run("sitecustomize", sys.path)  # Python runs only the first that it finds, and there may be another
