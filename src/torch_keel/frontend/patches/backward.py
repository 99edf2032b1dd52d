"""The autograd engine believes that a Python device has one index, and asserts on any other, unless it runs on the
calling thread. It also loses the exception of a failed hook to the device guard (see `guard`).
"""

import functools
from typing import Any

import torch

from torch_keel.frontend import guard


def install() -> None:
    run = torch.autograd.graph._engine_run_backward

    @functools.wraps(run)
    def run_on_this_thread(*args: Any, **kwargs: Any) -> Any:
        try:
            with torch.autograd.set_multithreading_enabled(False):
                return run(*args, **kwargs)
        except BaseException as error:
            symptom = error
        try:
            guard.raise_set_aside()
            raise symptom
        finally:
            del symptom  # or its traceback, this frame and the graph would keep each other alive

    torch.autograd.graph._engine_run_backward = torch.autograd._engine_run_backward = run_on_this_thread
