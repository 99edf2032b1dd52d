"""Graphs: eager code that is captured once, and replayed with no Python for each launch."""

import importlib
import itertools
from collections.abc import Iterable
from contextlib import ExitStack, nullcontext
from typing import TYPE_CHECKING

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from torch_keel.bridge import capturing, tensors
from torch_keel.frontend import autocast
from torch_keel.frontend.api import selection
from torch_keel.frontend.loading import load_ops
from torch_keel.runtime import devices, shelter
from torch_keel.warn import warn

if TYPE_CHECKING:
    from torch_keel.compile.recorder import Recorder, Recording

Pool = tuple[int, int]
_pools = itertools.count(1)


def is_current_stream_capturing() -> bool:
    return capturing.observer() is not None


def graph_pool_handle() -> Pool:
    """Temporaries go back to the device between replays, so all graphs share memory, whatever their pools."""
    return 0, next(_pools)


class Graph:
    """Mirrors ``torch.cuda.CUDAGraph``."""

    def __init__(self, keep_graph: bool = False) -> None:
        self._recorder: Recorder | None = None
        self._recording: Recording | None = None
        self._hooks = ExitStack()
        self._pool = graph_pool_handle()

    def capture_begin(self, pool: Pool | None = None, capture_error_mode: str = "global") -> None:
        """From now on, this thread's ops on the current device are noted instead of run."""
        if self._recorder or is_current_stream_capturing():
            raise RuntimeError("capture_begin: a capture is already under way. End it first.")
        if self._recording:
            raise RuntimeError("capture_begin: this graph has been captured already. Call reset(), or make another.")
        load_ops()
        shelter.call(nullcontext(), self._begin, pool)

    def _begin(self, pool: Pool | None) -> None:
        recorder = importlib.import_module("torch_keel.compile.recorder").Recorder(devices.get(devices.current()))
        recorder.begin()
        self._recorder, self._pool = recorder, pool or self._pool
        # A cast of a weight that was made on one side of the capture would be stale, or empty, on the other.
        autocast.forget_weights()
        self._hooks.callback(autocast.forget_weights)
        watch = _OptimizerWatch()
        self._hooks.enter_context(register_optimizer_step_pre_hook(watch.before_step))
        self._hooks.enter_context(register_optimizer_step_post_hook(watch.after_step))

    def capture_end(self) -> None:
        recorder = self._recorder
        if recorder is None or capturing.observer() is not recorder:
            raise RuntimeError("capture_end: this thread is not capturing this graph. Call capture_begin first.")
        shelter.call(nullcontext(), self._end, recorder, True)
        if recorder.is_empty:
            warn(f"The graph is empty: no op ran on {recorder.device.name}, the current device, during the capture.")

    def _end(self, recorder: "Recorder", is_whole: bool) -> None:
        self._recorder = None
        self._hooks.close()
        if is_whole:
            self._recording = recorder.finish()
        else:
            recorder.abandon()

    def replay(self) -> None:
        if self._recording is None:
            raise RuntimeError("replay: this graph holds no finished capture.")
        if is_current_stream_capturing():
            raise RuntimeError("replay: a graph cannot be replayed during a capture. Call the code that it holds.")
        self._recording.replay()

    def reset(self) -> None:
        """Drops the capture, finished or not, and the tensors that only the graph was keeping."""
        if self._recorder and capturing.observer() is self._recorder:
            shelter.call(nullcontext(), self._end, self._recorder, False)
        self._recording = None

    def pool(self) -> Pool:
        return self._pool

    def instantiate(self) -> None:
        """A graph is ready as soon as its capture ends."""

    def register_generator_state(self, generator: torch.Generator) -> None:
        """A graph finds the generators that it uses by itself."""


class graph:
    """Captures the body of a ``with`` block, as ``torch.cuda.graph`` does."""

    def __init__(
        self,
        cuda_graph: Graph,
        pool: Pool | None = None,
        stream: torch.Stream | None = None,
        capture_error_mode: str = "global",
    ) -> None:
        if not isinstance(cuda_graph, Graph):
            raise TypeError(f"graph: expected a torch.keel.Graph, but got {type(cuda_graph).__name__}.")
        self._graph, self._pool, self._index = cuda_graph, pool, None if stream is None else stream.device_index

    def __enter__(self) -> None:
        was_capturing = is_current_stream_capturing()
        try:
            with selection.device(selection.index_of(self._index)):
                self._graph.capture_begin(self._pool)
        except BaseException:  # such as an interrupt, which may come when the capture has begun
            if is_current_stream_capturing() and not was_capturing:
                self._graph.reset()
            raise

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        try:
            if error is None:
                self._graph.capture_end()
        finally:
            if is_current_stream_capturing():
                self._graph.reset()


class _OptimizerWatch:
    """A replay repeats only what happened on the device. These are the two ways in which a step does more."""

    def __init__(self) -> None:
        self._states = 0

    def before_step(self, optimizer: Optimizer, *_: object) -> None:
        if not is_current_stream_capturing():
            return
        self._states = _count(optimizer.state.values())
        for group in optimizer.param_groups:
            if (
                group.get("capturable") is False
                and not group.get("fused")
                and any(map(tensors.is_ours, group["params"]))
            ):
                raise RuntimeError(
                    f"{type(optimizer).__name__} counts its steps on the CPU, which a graph would not do again. "
                    "Make it with capturable=True."
                )

    def after_step(self, optimizer: Optimizer, *_: object) -> None:
        if is_current_stream_capturing() and _count(optimizer.state.values()) > self._states:
            warn(
                f"{type(optimizer).__name__} made its state during the capture, so every replay will start it afresh. "
                "Take one step before the capture."
            )


def _count(states: Iterable[dict[str, object]]) -> int:
    return sum(isinstance(value, torch.Tensor) for state in states for value in state.values())
