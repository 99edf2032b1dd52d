"""GPU time for each op and kernel."""

import json
import os
from collections import defaultdict
from typing import Any, Literal, NamedTuple

from torch_keel.frontend.api.selection import DeviceLike, index_of
from torch_keel.runtime import devices
from torch_keel.runtime.launch.timing import Span


class Row(NamedTuple):
    """The totals for one op or kernel."""

    name: str
    launches: int
    seconds: float


def _seconds(spans: list[Span]) -> float:
    return sum(span.seconds for span in spans)


class profile:
    """Times every launch on a device during a ``with`` block. Print it afterwards for a table."""

    def __init__(self, device: DeviceLike = None) -> None:
        self._index = index_of(device)
        self._spans: list[Span] = []

    def __enter__(self) -> "profile":
        devices.get(self._index).start_profile()
        return self

    def __exit__(self, *exception: object) -> None:
        self._spans = devices.get(self._index).stop_profile()

    def _grouped(self, by: Literal["op", "kernel"]) -> list[tuple[str, list[Span]]]:
        if by not in ("op", "kernel"):
            raise ValueError(f"profile: by must be 'op' or 'kernel', not {by!r}.")
        groups = defaultdict(list)
        for span in self._spans:
            groups[getattr(span, by)].append(span)
        return sorted(groups.items(), key=lambda group: -_seconds(group[1]))

    def rows(self, by: Literal["op", "kernel"] = "op") -> list[Row]:
        """Totals for each op or each kernel, the costliest first."""
        return [Row(name, len(spans), _seconds(spans)) for name, spans in self._grouped(by)]

    def table(self, by: Literal["op", "kernel"] = "op", row_limit: int | None = 30) -> str:
        """The rows, with the bandwidth that each reached, and for products the rate of arithmetic."""
        shown, total = [*self._grouped(by)[:row_limit], ("Total", self._spans)], _seconds(self._spans) or 1
        lines = [[by.capitalize(), "Launches", "GPU ms", "Share", "Mean us", "GB/s", "GFLOP/s"]]
        for name, spans in shown:
            seconds = _seconds(spans)
            times = f"{seconds * 1e3:.3f}", f"{seconds / total:.1%}", f"{seconds * 1e6 / (len(spans) or 1):.1f}"
            amounts = sum(span.traffic for span in spans), sum(span.flops for span in spans)
            rates = (f"{amount / seconds / 1e9:,.1f}" if amount and seconds else "-" for amount in amounts)
            lines.append([name, f"{len(spans):,}", *times, *rates])
        width = max(len(name) for name, *_ in lines)
        return "\n".join(name.ljust(width) + "".join(f" {cell:>10}" for cell in cells) for name, *cells in lines)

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
                "args": {"kernel": span.kernel, "bytes": round(span.traffic), "flops": round(span.flops)},
            }
            for span in self._spans
        ]

    def export_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes a file for Perfetto or ``chrome://tracing``."""
        with open(path, "w", encoding="utf-8") as file:
            json.dump({"traceEvents": self.trace_events()}, file)
