"""Carries the emulation into every Python process that this one starts, through the environment."""

import os
from pathlib import Path

_MARK = "_KEEL_EMULATES_CUDA"
_STARTUP = str(Path(__file__).with_name("startup"))


def pass_to_children() -> None:
    others = [entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry not in ("", _STARTUP)]
    os.environ["PYTHONPATH"] = os.pathsep.join([_STARTUP, *others])
    os.environ[_MARK] = "1"


def inherited() -> bool:
    return _MARK in os.environ
