"""Run a script that was written for CUDA, unchanged, on Keel."""

import argparse
import importlib.util
import os
import signal
import subprocess
import sys

from torch_keel.frontend import api
from torch_keel.frontend.cuda import inheritance


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "keel run (script.py | -m module) [arguments ...]"
    parser.add_argument("-m", dest="module", action="store_true", help="run a module, as python -m does")
    parser.add_argument("program", nargs=argparse.REMAINDER, help="the script or the module, and its arguments")


def _complaint(args: argparse.Namespace) -> str | None:
    if not args.program:
        return "name a script, or a module after -m"
    name = args.program[0]
    if not args.module:
        return None if os.path.exists(name) else f"there is no file {name!r}"
    package = name.partition(".")[0]
    found = package and (os.path.isdir(package) or os.path.exists(f"{package}.py") or importlib.util.find_spec(package))
    return None if found else f"there is no module {name!r}"


def main(args: argparse.Namespace) -> int:
    if complaint := _complaint(args):
        print(f"keel run: {complaint}", file=sys.stderr)
        return 2
    api.get_device_properties()  # without a device, the script would quietly choose the CPU
    # Python itself runs the script, so its arguments, traceback, signals and exit status are its own.
    inheritance.pass_to_children()
    command = [sys.executable, *["-m"] * args.module, *args.program]
    if os.name == "posix":
        os.execv(sys.executable, command)
    signal.signal(signal.SIGINT, lambda *_: None)  # the script gets Ctrl-C as well, and decides
    return subprocess.run(command).returncode
