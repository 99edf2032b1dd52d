"""The ``keel`` command."""

import argparse
import sys
from collections.abc import Sequence
from typing import NoReturn

from torch_keel import __version__
from torch_keel.cli import bench, demo, doctor, run
from torch_keel.frontend import api
from torch_keel.runtime.errors import DeviceUnavailableError

COMMANDS = {"demo": demo, "doctor": doctor, "bench": bench, "run": run}


class _Parser(argparse.ArgumentParser):
    """Reports a mistake in one line, without the usage text."""

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see {self.prog} --help)\n")


def main(argv: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="keel", description="A PyTorch device for any Vulkan GPU.")
    parser.add_argument("--version", action="version", version=f"keel {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        module.add_arguments(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    args = parser.parse_args(argv)
    try:
        api.get_settings()
    except ValueError as error:  # a bad KEEL_* value
        parser.exit(2, f"keel: {error}\n")
    try:
        return COMMANDS[args.command].main(args)
    except DeviceUnavailableError as error:
        print(f"keel {args.command}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
