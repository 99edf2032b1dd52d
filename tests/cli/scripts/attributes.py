"""Whatever Keel replaces in PyTorch still has the original's name and attributes, and takes its keywords."""

import inspect
import sys
from types import ModuleType

import torch


def callables():
    found = {}
    for path, module in sys.modules.copy().items():
        if path.partition(".")[0] == "torch" and type(module) is ModuleType:
            for name, value in vars(module).copy().items():
                found[path, name] = value
                if type(value) is type and value.__module__ == path:
                    found |= {(path, name, key): item for key, item in vars(value).items() if key[0] != "_"}
    return {path: value for path, value in found.items() if callable(value)}


before = callables()
import torch_keel  # noqa: E402, F401

torch.keel.emulate_cuda()
replaced = [(path, before[path], new) for path, new in callables().items() if before.get(path, new) is not new]
assert len(replaced) > 100
for path, old, new in replaced:
    assert new.__name__ == old.__name__, path
    wanted = [name for name in dir(old) if name == "__wrapped__" or not name.startswith("_")]
    assert [name for name in wanted if not hasattr(new, name)] == [], path
    if inspect.isfunction(old):
        assert new.__doc__ == old.__doc__ and inspect.signature(new) == inspect.signature(old), path
        parameters = inspect.signature(old).parameters.values()
        keywords = {each.name: None for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD}
        inspect.signature(new, follow_wrapped=False).bind_partial(**keywords)

assert torch.cuda.memory.empty_cache is torch.cuda.empty_cache
assert type(torch.default_generator) in {torch.Generator}
assert torch.UntypedStorage(1)._new_shared(3).nbytes() == 3  # a class method, called on an instance
