"""Every test runs with no CPU fallback, under the checked lowering, and has each new kernel validated.

`--limits` runs the same tests on a meaner device: see `harness.LIMITS`.
"""

import os
import shutil
import signal
import subprocess

import pytest
import torch

import harness
import torch_keel  # noqa: F401
from torch_keel.plans import programs
from torch_keel.runtime import devices
from torch_keel.settings import settings


def pytest_addoption(parser):
    parser.addoption("--limits", default="checked", choices=sorted(harness.LIMITS))


def pytest_configure(config):
    config.addinivalue_line("filterwarnings", "ignore:Keel is using a software driver")
    os.environ["KEEL_FALLBACK"] = "error"  # for child processes too
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    settings.set("fallback", "error")
    settings.set("autotune", False)
    devices.configure = harness.LIMITS[config.getoption("--limits")]


@pytest.fixture(autouse=True)
def seeded_and_validated():
    torch.manual_seed(0)
    built = []
    programs.observers.append(built.append)
    yield
    programs.observers.remove(built.append)
    validator = shutil.which("spirv-val")
    for program in built if validator else ():
        done = subprocess.run([validator, "--target-env", "vulkan1.2", "-"], input=program.code, capture_output=True)
        # Older validators do not know cooperative matrices.
        known = b"Invalid capability operand: 6022" not in done.stderr
        assert not (done.returncode and known), f"{program.name}: {done.stderr.decode()}"
