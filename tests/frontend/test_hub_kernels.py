"""Against a small copy of the interface of the ``kernels`` package, whose functions say that they were reached."""

import sys
from types import ModuleType

import pytest
import torch

from torch_keel.frontend import names
from torch_keel.frontend.patches import hub_kernels


def module(monkeypatch, name, **attributes):
    made = ModuleType(name)
    vars(made).update(attributes)
    monkeypatch.setitem(sys.modules, name, made)
    return made


@pytest.fixture
def kernels(monkeypatch):
    functions = {
        "kernelize": lambda model, *, mode, device=None: "replaced",
        "get_kernel": lambda repository, *, backend=None: "fetched",
        "has_kernel": lambda repository, *, backend=None: True,
    }
    kernels = module(monkeypatch, "kernels", LayerRepository=object, **functions)
    module(monkeypatch, "imported_earlier", renamed=kernels.kernelize)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    hub_kernels.install()
    return kernels


def test_a_model_on_keel_keeps_its_layers(kernels):
    model = torch.nn.Linear(1, 1)
    assert kernels.kernelize(model, mode=0) == kernels.kernelize(model, mode=0, device="cuda") == "replaced"
    assert kernels.kernelize(model, mode=0, device=torch.device("keel:0")) is model
    assert sys.modules["imported_earlier"].renamed(model.to("keel"), mode=0) is model


def test_no_cuda_binaries_are_fetched_where_cuda_means_keel(kernels, monkeypatch):
    assert kernels.get_kernel("some/kernel") == "fetched" and kernels.has_kernel("some/kernel")
    monkeypatch.setattr(names, "TYPES", {"keel", "cuda"})
    model = torch.nn.Linear(1, 1)
    assert kernels.kernelize(model, mode=0, device="cuda") is model and not kernels.has_kernel("some/kernel")
    with pytest.raises(FileNotFoundError, match="cannot run on Keel"):
        kernels.get_kernel("some/kernel")
    assert kernels.get_kernel("some/kernel", backend="cpu") == "fetched"


def test_a_programs_own_module_of_that_name_is_left_alone(monkeypatch):
    own = module(monkeypatch, "kernels", get_kernel=print)
    hub_kernels.install()
    assert own.get_kernel is print
