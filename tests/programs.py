"""Runs Python programs in fresh processes, for tests of what happens once in a process or between processes."""

import ctypes
import glob
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]


def environment(**changes):
    path = os.pathsep.join(filter(None, [str(ROOT / "src"), str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
    return os.environ | {"PYTHONPATH": path, "KEEL_FALLBACK": "error", "OMP_NUM_THREADS": "1"} | changes


def python(*arguments, status=0, cwd=None, **variables):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, env=environment(**variables), cwd=cwd, capture_output=True, text=True, timeout=900)
    assert done.returncode == status, f"status {done.returncode}\n{done.stdout[-4000:]}\n{done.stderr[-4000:]}"
    return done


def keel(*arguments, **options):
    return python("-m", "torch_keel.cli", *arguments, **options)


def _skip_under_wine():
    if sys.platform == "win32" and hasattr(ctypes.windll.ntdll, "wine_get_version"):
        pytest.skip("Wine passes Vulkan to Linux's loader, which does not see a Windows program's VK_DRIVER_FILES")


def two_devices(folder):
    """Variables that give two software devices: the loader lists a driver once for each of its manifests."""
    _skip_under_wine()
    chosen = os.environ.get("VK_DRIVER_FILES", "").split(os.pathsep)
    manifests = [path for path in chosen if "lvp" in path] or glob.glob("/usr/share/vulkan/icd.d/lvp_icd*.json")
    if not manifests:
        pytest.skip("needs Mesa's software driver")
    copies = [str(shutil.copy(manifests[0], folder / f"lvp_{number}.json")) for number in range(2)]
    return {"VK_DRIVER_FILES": os.pathsep.join(copies), "NODEVICE_SELECT": "1"}


def no_driver(folder):
    _skip_under_wine()
    absent = str(folder / "absent.json")
    return {"VK_DRIVER_FILES": absent, "VK_ICD_FILENAMES": absent, "KEEL_DRIVER": "vulkan", "CUDA_VISIBLE_DEVICES": ""}
