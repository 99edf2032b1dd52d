"""GPU time for each op and kernel."""

import json
import os
from collections import defaultdict
from typing import Any, Literal, NamedTuple

from torch_keel.frontend.api.selection import DeviceLike, index_of
from torch_keel.runtime import devices


class Row(NamedTuple):
    """The totals for one op or kernel."""

    name: str
    launches: int
    seconds: float


class profile:
    """Times every launch on a device during a ``with`` block. Print it afterwards for a table."""

    def __init__(self, device: DeviceLike = None) -> None:
        self._index = index_of(device)
        self._spans: list[Any] = []

    def __enter__(self) -> "profile":
        devices.get(self._index).start_profile()
        return self

    def __exit__(self, *exception: object) -> None:
        self._spans = devices.get(self._index).stop_profile()

    def rows(self, by: Literal["op", "kernel"] = "op") -> list[Row]:
        """Totals for each op or each kernel, the costliest first."""
        if by not in ("op", "kernel"):
            raise ValueError(f"profile: by must be 'op' or 'kernel', not {by!r}.")
        times = defaultdict(list)
        for span in self._spans:
            times[getattr(span, by)].append(span.seconds)
        return sorted((Row(name, len(each), sum(each)) for name, each in times.items()), key=lambda row: -row.seconds)

    def table(self, by: Literal["op", "kernel"] = "op", row_limit: int | None = 30) -> str:
        rows = self.rows(by)
        total = Row("Total", sum(row.launches for row in rows), sum(row.seconds for row in rows))
        shown = [*rows[:row_limit], total]
        width = max(len(by), *(len(row.name) for row in shown))
        lines = [f"{by.capitalize():<{width}}  {'Launches':>9}  {'GPU ms':>10}  {'Share':>6}  {'Mean us':>10}"]
        for name, launches, seconds in shown:
            share, mean = seconds / (total.seconds or 1), seconds / (launches or 1)
            lines.append(f"{name:<{width}}  {launches:>9,}  {seconds * 1e3:>10.3f}  {share:>6.1%}  {mean * 1e6:>10.1f}")
        return "\n".join(lines)

    def __str__(self) -> str:
        return self.table()

    def trace_events(self, start_us: float = 0.0) -> list[dict[str, Any]]:
        """The launches as events of the Chrome trace format, the first of them at `start_us`."""
        origin = min((span.start for span in self._spans), default=0.0)
        place = {"ph": "X", "cat": "kernel", "pid": f"keel:{self._index}", "tid": "GPU"}
        return [
            {
                **place,
                "name": span.op,
                "ts": start_us + (span.start - origin) * 1e6,
                "dur": span.seconds * 1e6,
                "args": {"kernel": span.kernel},
            }
            for span in self._spans
        ]

    def export_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes a file for Perfetto or ``chrome://tracing``."""
        with open(path, "w", encoding="utf-8") as file:
            json.dump({"traceEvents": self.trace_events()}, file)
