"""Every test runs with no CPU fallback, under the checked lowering, and has each new kernel validated.

`--limits` runs the same tests on a meaner device: see `harness.LIMITS`.
"""

import hashlib
import os
import shutil
import signal
import subprocess
import tempfile
import warnings
from pathlib import Path

import pytest
import torch

import harness
import torch_keel  # noqa: F401
from torch_keel.bridge.cache import forget_plans
from torch_keel.drivers.webgpu import shader
from torch_keel.lang.symbols import peek
from torch_keel.plans import programs
from torch_keel.plans.plan import Plan
from torch_keel.runtime import devices
from torch_keel.settings import settings

VALIDATOR = shutil.which("spirv-val")


def pytest_addoption(parser):
    parser.addoption("--limits", default="checked", choices=sorted(harness.LIMITS))
    parser.addoption("--wgsl", type=Path, help="under KEEL_DRIVER=webgpu, a folder in which to keep every kernel")


def pytest_configure(config):
    config.addinivalue_line("filterwarnings", "ignore:Keel is using a software driver")
    os.environ["KEEL_FALLBACK"] = "error"  # for child processes too
    if "KEEL_CACHE_DIR" not in os.environ:  # so that every kernel is traced, and the user's own cache is left alone
        folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        os.environ["KEEL_CACHE_DIR"] = folder.name
        config.add_cleanup(folder.cleanup)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    settings.set("fallback", "error")
    settings.set("autotune", False)
    devices.configure = harness.LIMITS[config.getoption("--limits")]
    devices.backend = harness.BACKENDS.get(config.getoption("--limits"), devices.backend)
    if not VALIDATOR:
        message = "spirv-val is not installed, so the validation of kernels is skipped. It comes with SPIRV-Tools."
        config.issue_config_time_warning(pytest.PytestWarning(message), stacklevel=2)


def validate(program):
    done = subprocess.run([VALIDATOR, "--target-env", "vulkan1.2", "-"], input=program.code, capture_output=True)
    if b"Invalid capability operand: 6022" in done.stderr:
        warnings.warn("spirv-val is too old to validate cooperative matrices: skipped", stacklevel=1)
    else:
        assert not done.returncode, f"{program.name}: {done.stderr.decode()}"


def keep(program, folder):
    """wgpu has validated it. `tools/tint.sh` gives it to a stricter reader."""
    manifest = shader.Manifest.of(code := program.code.decode())
    source = shader.completed(code, manifest, range(2) if manifest.is_switched else manifest.unshared)
    (folder / f"{program.name}-{hashlib.sha256(program.code).hexdigest()[:12]}.wgsl").write_text(source)


@pytest.fixture(autouse=True)
def seeded_and_validated(pytestconfig):
    torch.manual_seed(0)
    built = []
    programs.observers.append(built.append)
    yield
    programs.observers.remove(built.append)
    for program in built:
        is_wgsl = program.code.startswith(b"//")
        if is_wgsl and pytestconfig.option.wgsl:
            keep(program, pytestconfig.option.wgsl)
        elif VALIDATOR and not is_wgsl:
            validate(program)


@pytest.fixture
def launches(monkeypatch):
    """The work of each launch that is planned, in loads and multiplications. Planning stops if they are too many."""
    planned, launch = [], Plan.launch

    def counted(plan, kernel, groups, size, *args, cost=1, **options):
        planned.append(peek(groups) * peek(size) * peek(cost))
        assert len(planned) <= 100 and sum(planned) <= 1e9, f"{len(planned)} launches, of {sum(planned):.0e} in all"
        launch(plan, kernel, groups, size, *args, cost=cost, **options)

    devices.get(0)  # opening it launches the checks of its features
    forget_plans()
    monkeypatch.setattr(Plan, "launch", counted)
    return planned
