"""``torch.profiler`` gets a device's times from a C++ plug-in. Keel's come from its own profiler, and are merged in."""

import json
import time
from collections.abc import Callable
from typing import Any

from torch.autograd import DeviceType
from torch.autograd.profiler import profile
from torch.autograd.profiler_util import FunctionEvent

from torch_keel.frontend import NAME, api, names
from torch_keel.frontend.wrapping import around


def _init(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
    if ("cuda" if kwargs.get("use_cuda") else kwargs.get("use_device")) not in names.TYPES:
        return original(self, *args, **kwargs)
    kwargs.pop("use_cuda", None)
    original(self, *args, **kwargs | {"use_device": None, "use_cpu": True})
    self.use_device = NAME


def _start(original: Callable[..., None], self: Any) -> None:
    original(self)
    if self.use_device == NAME:
        self._keel = api.profile().__enter__()
        self._keel_start_ns = time.time_ns()


def _stop(original: Callable[..., Any], self: Any, *exception: object) -> Any:
    if hasattr(self, "_keel"):
        self._keel.__exit__()
    return original(self, *exception)


def _parse(original: Callable[..., Any], self: Any, result: Any, *args: Any, **kwargs: Any) -> list[FunctionEvent]:
    events = original(self, result, *args, **kwargs)
    if hasattr(self, "_keel"):
        launches = self._keel.trace_events((self._keel_start_ns - result.trace_start_ns()) / 1e3)
        place = {
            "thread": 0,
            "use_device": NAME,
            "device_type": DeviceType.PrivateUse1,
            "stack": [],
            "input_shapes": [],
        }
        for number, launch in enumerate(launches, max((event.id for event in events), default=0) + 1):
            start, end = launch["ts"], launch["ts"] + launch["dur"]
            events.append(FunctionEvent(number, f"{NAME}::{launch['name']}", start_us=start, end_us=end, **place))
    return events


def _export(original: Callable[..., None], self: Any, path: str, *args: Any, **kwargs: Any) -> None:
    original(self, path, *args, **kwargs)
    if hasattr(self, "_keel") and not str(path).endswith(".gz"):
        with open(path, encoding="utf-8") as file:
            trace = json.load(file)
        trace["traceEvents"] += self._keel.trace_events(
            (self._keel_start_ns - trace.get("baseTimeNanoseconds", 0)) / 1e3
        )
        with open(path, "w", encoding="utf-8") as file:
            json.dump(trace, file)


def install() -> None:
    around(profile, "__init__")(_init)
    around(profile, "_start_trace")(_start)
    around(profile, "__exit__")(_stop)
    around(profile, "_parse_kineto_results")(_parse)
    around(profile, "export_chrome_trace")(_export)
