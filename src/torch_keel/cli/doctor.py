"""List the devices, say why any is passed over, and test the others against the CPU."""

import argparse
import dataclasses
import getpass
import json
import platform
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from torch_keel import __version__
from torch_keel.cli import children
from torch_keel.cli.self_test import DRIVER_CHECKS, PAGED, TESTS
from torch_keel.drivers.adapter import Adapter
from torch_keel.frontend import api
from torch_keel.runtime import devices
from torch_keel.settings import settings

SECONDS_A_TEST = 600  # Direct3D 12's compiler takes seconds over each product, and one test has eighteen
_CHILD = "from torch_keel.cli.self_test import main; main()"
_PERSONAL = ("uuid", "cache_dir")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print a report for a bug tracker; it has nothing personal")
    parser.add_argument("--no-tests", action="store_true", help="only list the devices")


def why_passed_over(adapter: Adapter, used: list[Adapter]) -> str:
    if settings.driver not in ("auto", adapter.api.lower()):
        return f"KEEL_DRIVER is {settings.driver}."
    if adapter.api == "WebGPU" and adapter not in devices.survey():
        return "Vulkan comes first. To use WebGPU instead, set KEEL_DRIVER=webgpu."
    if adapter.missing:
        return f"it lacks {', '.join(adapter.missing)}. A newer driver from its maker may add that."
    if adapter.kind != "software" and any(adapter.uuid == other.uuid for other in used):
        return "it is a card that is listed above, seen through a second driver. VK_DRIVER_FILES picks the driver."
    if settings.visible_devices is not None:
        return "KEEL_VISIBLE_DEVICES does not name it. Add it there, or unset the variable."
    return "it is a software driver, and there is a GPU. To use it, name it in KEEL_VISIBLE_DEVICES."


def _self_test(index: int) -> Iterator[dict[str, Any]]:
    for names in ([DRIVER_CHECKS, *(name for name in TESTS if name != PAGED)], [PAGED] * (PAGED in TESTS)):
        yield from children.results([sys.executable, "-c", _CHILD, str(index)], names, SECONDS_A_TEST)


def _describe(adapter: Adapter) -> str:
    shapes = ", ".join("x".join(map(str, shape)) for shape in adapter.matrix_shapes) or "none"
    return (
        f"  Driver     {adapter.driver}, model {adapter.vendor:04x}:{adapter.model:04x}\n"
        f"  Through    {adapter.api} {adapter.api_version}\n"
        f"  Memory     {adapter.memory / 2**30:.1f} GiB, {adapter.max_allocation / 2**30:.1f} GiB in one allocation\n"
        f"  Workgroup  {adapter.max_invocations} invocations, {adapter.shared_memory // 1024} KiB shared, "
        f"subgroups of {adapter.subgroup_size}, {adapter.max_groups:,} to an axis\n"
        f"  Matrices   {shapes}\n"
        f"  Features   {', '.join(sorted(adapter.features)) or 'none'}"
    ) + "".join(f"\n  Not used   {feature}: {reason}" for feature, reason in adapter.withheld)


def _anonymous(value: Any) -> Any:
    """Leaves out what identifies a person or one card. Error messages can hold paths."""
    if isinstance(value, dict):
        return {key: _anonymous(item) for key, item in value.items() if key not in _PERSONAL}
    if isinstance(value, list | tuple | frozenset):
        return [_anonymous(item) for item in (sorted(value) if isinstance(value, frozenset) else value)]
    if not isinstance(value, str):
        return value
    try:
        home, user = str(Path.home()), getpass.getuser()
    except (OSError, KeyError, RuntimeError):  # a container's user may have neither
        return value
    return re.sub(rf"(?<=[/\\]){re.escape(user)}\b", "USER", value.replace(home, "~") if len(home) > 1 else value)


def main(args: argparse.Namespace) -> int:
    def say(text: str) -> None:
        if not args.json:
            print(text, flush=True)

    system = f"{platform.system()} {platform.release()} {platform.machine()}"
    versions = {"Keel": __version__, "PyTorch": str(torch.__version__), "Python": platform.python_version()}
    say(", ".join([*(f"{name} {version}" for name, version in versions.items()), system]))
    used = [devices.configure(adapter)[0] for adapter in devices.adapters()]
    problem = None if used else devices.why_none()
    entries, healthy = [], problem is None
    for index, adapter in enumerate(used):
        say(f"\nkeel:{index}  {adapter.name} ({adapter.kind})\n{_describe(adapter)}")
        tests = {}
        for result in () if args.no_tests else _self_test(index):
            tests[result["name"]] = result.get("error") or result.get("note", "ok")
            healthy &= "error" not in result
            say(f"  Test       {result['name']:<20}{'FAILED: ' * ('error' in result)}{tests[result['name']]}")
        entries.append({"index": index, **dataclasses.asdict(adapter), "tests": tests})
    for adapter in (each for name in devices.APIS for each in devices.listed_by(name)[0]):
        if adapter.position not in {each.position for each in used}:
            reason = why_passed_over(adapter, used)
            say(f"\nNot used  {adapter.name} ({adapter.kind}, {adapter.driver}): {reason}")
            entries.append({"index": None, **dataclasses.asdict(adapter), "passed_over": reason})
    if not healthy and used:
        say("\nKEEL_DISABLE may get round a failure: try matrices, then subgroups. Please report it, with --json.")
    if problem:
        say(f"\n{problem}")
    if args.json:
        report = {**versions, "system": system, "settings": api.get_settings(), "problem": problem, "devices": entries}
        print(json.dumps(_anonymous(report), indent=2))
    return 0 if healthy else 1
