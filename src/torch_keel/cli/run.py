"""Run a script that was written for CUDA, unchanged, on Keel."""

import argparse
import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import sysconfig

from torch_keel.frontend import api
from torch_keel.frontend.cuda import inheritance


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "keel run (script.py | -m module | command) [arguments ...]"
    parser.add_argument("-m", dest="module", action="store_true", help="run a module, as python -m does")
    parser.add_argument(
        "program", nargs=argparse.REMAINDER, help="a script, a module or a command such as torchrun, and its arguments"
    )


def _is_module(name: str) -> bool:
    package = name.partition(".")[0]
    return bool(
        package and (os.path.isdir(package) or os.path.exists(f"{package}.py") or importlib.util.find_spec(package))
    )


def _launcher(name: str, module: bool) -> list[str] | None:
    """The start of the command line that runs the program, if it exists."""
    if module:
        return [sys.executable, "-m", name] if _is_module(name) else None
    if os.path.exists(name):
        return [sys.executable, name]
    # This environment's commands come first, even if it is not activated: they can import Keel.
    found = shutil.which(name, path=sysconfig.get_path("scripts")) or shutil.which(name)
    return [found] if found else None


def _refuse(complaint: str) -> int:
    print(f"keel run: {complaint}", file=sys.stderr)
    return 2


def _signed(status: int) -> int:
    """Windows' statuses have 32 bits, and a crash's has the top one set. `sys.exit` takes those only as negative."""
    return status - 2**32 if status >= 2**31 else status


def main(args: argparse.Namespace) -> int:
    program = args.program[args.program[:1] == ["--"] :]
    if not program:
        return _refuse("name a script, a command, or a module after -m")
    name, *arguments = program
    if not (launcher := _launcher(name, args.module)):
        return _refuse(f"there is no {'module' if args.module else 'file or command'} {name!r}")
    api.get_device_properties()  # without a device, the script would quietly choose the CPU
    # Python itself runs the script, so its arguments, traceback, signals and exit status are its own.
    inheritance.pass_to_children()
    command = [*launcher, *arguments]
    if os.name == "posix":
        os.execv(command[0], command)
    signal.signal(signal.SIGINT, lambda *_: None)  # the script gets Ctrl-C as well, and decides
    return _signed(subprocess.run(command).returncode)
