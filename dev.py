#!/usr/bin/env python3
"""Runs Keel from a checkout, with nothing installed but Python.

    python3 dev.py demo                     train a model on the GPU
    python3 dev.py test [pytest's options]  run the tests
    python3 dev.py check                    run ruff, mypy and import-linter
    python3 dev.py --torch 2.11.0 test      the same on another PyTorch ("newest" works too)

The first run makes a virtual environment in .venv and, if there is no Vulkan driver, installs a software one.
"""

import argparse
import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
TORCH = "2.13.0"
CPU_WHEELS = "https://download.pytorch.org/whl/cpu"
DRIVER_COMMANDS = {
    "apt-get": ["apt-get update", "apt-get install -y --no-install-recommends libvulkan1 mesa-vulkan-drivers"],
    "dnf": ["dnf install -y vulkan-loader mesa-vulkan-drivers"],
    "pacman": ["pacman -S --noconfirm --needed vulkan-icd-loader vulkan-swrast"],
    "zypper": ["zypper install -y libvulkan1 libvulkan_lvp"],
    "brew": ["brew install molten-vk vulkan-loader"],
}


def succeeds(*command, quiet=False):
    return subprocess.run([str(part) for part in command], cwd=ROOT, capture_output=quiet).returncode == 0


def run(*command):
    if not succeeds(*command):
        sys.exit(f"dev.py: this failed: {' '.join(map(str, command))}")


def install_torch(pip, version):
    if version == "newest":
        return run(*pip, "--upgrade", "torch")
    print(f"Installing PyTorch {version}", flush=True)
    # On Linux the default build brings gigabytes of CUDA libraries, which Keel has no use for.
    cpu_build = f"torch=={version}+cpu"
    sources = [[], ["--index-url", CPU_WHEELS, "--retries", "1"]] if sys.platform == "linux" else []
    if not any(succeeds(*pip, "--no-deps", cpu_build, *source, quiet=True) for source in sources):
        run(*pip, f"torch=={version}")


def environment(version, extras):
    """Returns the folder of programs of a virtual environment that has Keel installed."""
    folder = ROOT / ".venv" if version == TORCH else ROOT / ".venv" / f"torch-{version}"
    programs = folder / ("Scripts" if os.name == "nt" else "bin")
    stamp = folder / f"installed{extras}"
    wanted = hashlib.sha256((ROOT / "pyproject.toml").read_bytes() + version.encode()).hexdigest()
    if version == "newest" or not stamp.exists() or stamp.read_text() != wanted:
        if not succeeds(sys.executable, "-m", "venv", folder):
            sys.exit("dev.py: could not make a virtual environment. On Debian or Ubuntu: apt-get install python3-venv")
        pip = [programs / "python", "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
        install_torch(pip, version)
        print("Installing Keel", flush=True)
        run(*pip, "--editable", f".{extras}")
        stamp.write_text(wanted)
    return programs


def has_device(programs):
    probe = "import torch, torch_keel; print(torch.keel.is_available())"
    answer = subprocess.run([programs / "python", "-c", probe], stdout=subprocess.PIPE, text=True)
    if answer.returncode:
        sys.exit("dev.py: Keel could not be loaded; the reason is above.")
    return answer.stdout.strip().endswith("True")


def ensure_driver(programs):
    if has_device(programs):
        return
    manager = next(filter(shutil.which, DRIVER_COMMANDS), None)
    if manager is None:
        sys.exit("dev.py: there is no usable Vulkan driver. Install the latest driver from your GPU's maker.")
    sudo = [] if manager == "brew" or os.geteuid() == 0 else ["sudo", "-n"]
    if sudo and not (shutil.which("sudo") and succeeds(*sudo, "true", quiet=True)):
        commands = " && ".join(f"sudo {command}" for command in DRIVER_COMMANDS[manager])
        sys.exit(f"dev.py: there is no usable Vulkan driver. To install one, run:\n\n    {commands}\n")
    print("There is no usable Vulkan driver: installing one", flush=True)
    for command in DRIVER_COMMANDS[manager]:
        run(*sudo, *command.split())
    if not has_device(programs):
        sys.exit(f"dev.py: there is still no usable device. To see why, run: {programs / 'keel'} doctor")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--torch", default=TORCH, metavar="VERSION", help=f"default: {TORCH}")
    parser.add_argument("task", choices=["demo", "test", "check"])
    parser.add_argument("options", nargs=argparse.REMAINDER, help="passed on to the demo or to pytest")
    args = parser.parse_args()
    if sys.version_info[:2] < (3, 10):  # noqa: UP036
        sys.exit(f"dev.py: Keel needs Python 3.10 or later, and this is {sys.version.split()[0]}.")

    programs = environment(args.torch, "" if args.task == "demo" else "[dev]")
    if args.task == "check":
        checks = [["ruff", "check"], ["ruff", "format", "--check"], ["mypy"], ["lint-imports"]]
        passed = [succeeds(programs / tool, *options) for tool, *options in checks]
        return 0 if all(passed) else 1
    ensure_driver(programs)
    command = [programs / "keel", "demo"] if args.task == "demo" else [programs / "python", "-m", "pytest"]
    return subprocess.run([*command, *args.options], cwd=ROOT).returncode


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
