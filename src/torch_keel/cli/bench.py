"""Time workloads on Keel beside the CPU, and CUDA if there is one."""

import argparse
import json
import re
import sys
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from torch_keel.cli import children
from torch_keel.cli.arguments import positive
from torch_keel.cli.workloads.catalogue import WORKLOADS
from torch_keel.cli.workloads.linalg import LINALG
from torch_keel.frontend import NAME, api

# The workloads are loaded as a package of their own, because importing torch_keel would break CUDA's backward pass.
_CHILD = f"""
import sys, types
sys.modules["_keel_workloads"] = package = types.ModuleType("_keel_workloads")
package.__path__ = [{str(Path(__file__).with_name("workloads"))!r}]
from _keel_workloads.timing import main
main()
"""
_CHOICES = ", ".join([*WORKLOADS, "linalg"])


def _workloads(text: str) -> list[str]:
    names = [each for name in text.split(",") for each in (LINALG if name == "linalg" else [name])]
    if unknown := [name for name in names if name not in WORKLOADS | LINALG]:
        raise argparse.ArgumentTypeError(f"no workload is called {unknown[0]!r}. Choose from {_CHOICES}")
    return names


def _devices(text: str) -> list[str]:
    names = text.split(",")
    if unknown := [name for name in names if not re.fullmatch(r"cpu|(keel|cuda)(:\d+)?", name)]:
        raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of keel, keel:N, cuda, cuda:N and cpu")
    return names


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--only", type=_workloads, default=list(WORKLOADS), help=f"some of {_CHOICES}")
    parser.add_argument("--devices", type=_devices, help="default: keel,cpu, and cuda if there is one")
    parser.add_argument("--size", choices=["full", "small"], help="default: small on a software driver, else full")
    parser.add_argument("--compile", action="store_true", help="run the models through torch.compile")
    precision = parser.add_mutually_exclusive_group()
    precision.add_argument("--tf32", action="store_true", help="let float32 matmuls and convolutions use tensor cores")
    precision.add_argument("--defaults", action="store_true", help="let only convolutions, as PyTorch does by default")
    parser.add_argument("--timeout", type=positive, default=300, help="seconds for each workload (default: 300)")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")


def _cell(result: dict[str, Any]) -> str:
    return "failed" if "error" in result else f"{result['ms']:,.3f}"


def _speed(ours: dict[str, Any], theirs: dict[str, Any]) -> str:
    return "" if "error" in ours or "error" in theirs else f"{theirs['ms'] / ours['ms']:.2f}"


def table(results: dict[str, dict[str, dict[str, Any]]], devices: list[str]) -> str:
    first, *others = devices
    rows = [["workload", *(f"{device} ms" for device in devices), *(f"{other}/{first}" for other in others)]]
    for name, by_device in results.items():
        speeds = [_speed(by_device[first], by_device[other]) for other in others]
        rows.append([name, *(_cell(by_device[device]) for device in devices), *speeds])
    lines = [f"{row[0]:<20}" + "".join(f"{cell:>14}" for cell in row[1:]) for row in rows]
    for name, by_device in results.items():
        lines += [f"{name} on {device}: {each['error']}" for device, each in by_device.items() if "error" in each]
    return "\n".join(lines)


def main(args: argparse.Namespace) -> int:
    devices = args.devices or [NAME, *["cuda"] * torch.cuda.is_available(), "cpu"]
    gpus = {device: api.get_device_properties(device) for device in devices if device.startswith(NAME)}
    size = args.size or ("small" if any(gpu.kind == "software" for gpu in gpus.values()) else "full")
    options = {"size": size, "compile": args.compile, "tf32": args.tf32, "defaults": args.defaults}

    results: dict[str, dict[str, dict[str, Any]]] = {name: {} for name in args.only}
    with tqdm(total=len(devices) * len(results), leave=False, disable=None) as bar:
        for device in devices:
            bar.set_description(device)
            command = [sys.executable, "-c", _CHILD, json.dumps({"device": device, **options})]
            for result in children.results(command, list(results), args.timeout):
                results[result.pop("name")][device] = result
                bar.update()

    names = {device: gpu.name for device, gpu in gpus.items()}
    if args.json:
        print(json.dumps({"torch": torch.__version__, "devices": names, **options, "results": results}, indent=2))
    else:
        for device, name in names.items():
            print(f"{device}: {name}")
        notes = ", compiled" * args.compile + ", TF32 allowed" * args.tf32 + ", PyTorch's defaults" * args.defaults
        print(f"Time of a step, at {size} size{notes}\n")
        print(table(results, devices))
    return int(any("error" in by_device[device] for by_device in results.values() for device in gpus))
