"""``torch.distributed`` for Keel tensors: each collective runs on host copies, through the group's CPU back end.

The copy to the host is made at once, so every rank starts its collectives in the order of its program. The exchange and
the copy back go on in the background, which lets ``DistributedDataParallel`` overlap them with the backward pass.
"""

import contextlib
import threading
import weakref
from collections import deque
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from torch_keel.bridge.arguments import tensors_in
from torch_keel.frontend import dispatcher

# The c10d ops, grouped by what each does with the tensors in its first argument. Any other tensors are only read.
READ_AND_WRITTEN = "allreduce_ allreduce_coalesced_ broadcast_ reduce_".split()
WRITTEN = """
    allgather_ _allgather_base_ allgather_coalesced_ allgather_into_tensor_coalesced_ alltoall_ alltoall_base_ gather_
    scatter_ reduce_scatter_ _reduce_scatter_base_ reduce_scatter_tensor_coalesced_ recv_ recv_any_source_
""".split()
READ = ["send"]
UNUSED = ["barrier"]

_NO_TIMEOUT = timedelta(0)


# A C++ caller holds only the C++ half of a work, and would wait for ever if the Python half were collected. So each is
# kept until it has been waited for, and for a while after. A finished work keeps no tensor alive.
_awaited: set["_Work"] = set()
_recent: deque["_Work"] = deque(maxlen=256)
# Keeps the last outputs alive for a caller that passes a temporary and then asks for the future.
_latest = threading.local()


class _Work(dist.Work):
    """The CPU's work, followed by the copies back to the device."""

    def __init__(self, on_host: dist.Work, outputs: list[torch.Tensor], staged: list[torch.Tensor]) -> None:
        super().__init__()
        self._on_host: Any = on_host
        self._copies = list(zip(outputs, staged))
        self._outputs = [weakref.ref(output) for output in outputs]
        self._sender: int | None = None
        self._lock = threading.Lock()
        _latest.outputs = outputs
        _awaited.add(self)
        self._after_exchange(None)

    def _finish(self) -> None:
        with self._lock, torch._C._AutoDispatchBelowADInplaceOrView():
            for output, staged in self._copies:
                output.copy_(staged)
            with contextlib.suppress(AttributeError, RuntimeError):  # only a receive has a sender
                self._sender = self._on_host._source_rank()
            self._copies, self._on_host = [], None

    def _after_exchange(self, value: Any) -> Any:
        """A future of `value` for when the work has finished, if gloo has a future to build it on."""

        def finish(exchange: torch.futures.Future[Any]) -> Any:
            exchange.wait()  # raises what gloo raised
            self._finish()
            return value

        try:
            return self._on_host.get_future().then(finish)
        except (AttributeError, RuntimeError):  # it has finished, or gloo has no future for this kind of work
            return None

    def _claim(self) -> list[torch.Tensor]:
        _recent.append(self)
        _awaited.discard(self)
        return [output for reference in self._outputs if (output := reference()) is not None]

    def wait(self, timeout: timedelta = _NO_TIMEOUT) -> bool:
        self._claim()
        if (on_host := self._on_host) is not None:
            on_host.wait(timeout)
            self._finish()
        return True

    def get_future(self) -> Any:
        future = self._after_exchange(self._claim())
        if future is None:
            future = torch.futures.Future()
            future.set_result(self.result())
        return future

    def result(self) -> list[torch.Tensor]:
        outputs = self._claim()
        self.wait()
        return outputs

    def is_completed(self) -> bool:
        on_host = self._on_host
        return on_host is None or (on_host.is_completed() and self.wait())

    def _source_rank(self) -> int:
        if self._sender is None:
            raise RuntimeError("source_rank: only a receive that has been waited for has one.")
        return self._sender

    source_rank = _source_rank


def _to_host(value: Any, with_data: bool) -> Any:
    if isinstance(value, list):
        return [_to_host(item, with_data) for item in value]
    if not isinstance(value, torch.Tensor):
        return value
    host = torch.empty(value.shape, dtype=value.dtype, device="cpu")
    return host.copy_(value) if with_data else host


def _kernel(name: str) -> Callable[..., Any]:
    reads, writes = name in READ_AND_WRITTEN + READ, name in READ_AND_WRITTEN + WRITTEN

    def kernel(first: Any, *rest: Any) -> Any:
        op = dispatcher.overload(name, "c10d")
        group = dist.ProcessGroup.unbox(next(value for value in rest if isinstance(value, torch.ScriptObject)))
        if torch.device("cpu") not in group._device_types:
            raise RuntimeError(f"{name}: this process group cannot carry Keel tensors. Use init_process_group('gloo').")
        with torch._C._AutoDispatchBelowADInplaceOrView():
            staged = _to_host(first, reads)
            result = op(staged, *_to_host(list(rest), True))
        on_host = dist.Work.unbox(result[-1] if isinstance(result, tuple) else result)
        work = _Work(on_host, tensors_in(first) if writes else [], tensors_in(staged))
        return (first, work.boxed()) if isinstance(result, tuple) else work.boxed()

    return kernel


def install() -> None:
    if dist.is_available():
        kernels = {name: _kernel(name) for name in READ_AND_WRITTEN + WRITTEN + READ + UNUSED}
        dispatcher.implement(kernels, "PrivateUse1", namespace="c10d")
