"""The policy after a device is lost: what to say, whether to try again, and how long to wait first."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch_keel.drivers.adapter import Adapter
from torch_keel.drivers.errors import DriverError
from torch_keel.drivers.interface import Driver
from torch_keel.runtime.errors import DeviceUnavailableError, Refusal

MOST_TRIES = 3  # recoveries in a row with no new work done between them
_RESETS, _WINDOW = 3, 60.0  # Windows halts after about five resets in a minute
_PAUSES = (0.1, 0.5, 2.0, 5.0)  # a GPU that is being reset cannot be opened


class Losses:
    """Counts one device's losses."""

    def __init__(self, name: str, adapter: Adapter) -> None:
        self._name, self._adapter = f"{name} ({adapter.name})", adapter
        self._times: deque[float] = deque(maxlen=_RESETS)
        self._in_a_row = 0
        self.suspect = 0  # the first journal event that had not ended
        self.caution = 1.0  # divides a submission's budget, until new work has been done
        self._restoring = False

    @contextmanager
    def restoring(self) -> Iterator[None]:
        self._restoring = True
        yield  # if this raises it stays set, for the loss that follows
        self._restoring = False

    def worked(self) -> None:
        """A new call has been recorded."""
        self.caution = 1.0

    def progressed(self) -> None:
        """A result has been read."""
        self._in_a_row, self.caution = 0, 1.0

    def give_up(self) -> None:
        self._in_a_row = MOST_TRIES

    def record(self, error: Exception, ops: list[str], position: int, recovering: bool) -> tuple[str, bool]:
        """The message, and whether to recover."""
        if position and not self._restoring:
            self._in_a_row = 0  # a recovery ends with a snapshot, so work has ended since the last one
        self._times.append(time.monotonic())
        self._in_a_row += 1
        self.suspect, self.caution = position, 2.0**self._in_a_row
        names = list(dict.fromkeys(ops))
        listed = ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")
        message = f"{self._name} was lost while running {listed} ({error})."
        if recovering and self._in_a_row <= MOST_TRIES:
            return f"{message} Keel is restoring its tensors and repeating the work.", True
        self.progressed()
        self._restoring = False
        remedy = (
            f"Recovery failed {MOST_TRIES} times in a row: check the GPU's driver, power and cooling."
            if recovering
            else "Load a checkpoint to go on, or set KEEL_RECOVER=1 to have Keel restore them."
        )
        return f"{message} Its tensors are gone; new ones will work. {remedy}", False

    def reopen(self, open_driver: Callable[[], Driver]) -> Driver:
        real = self._adapter.kind != "software"
        if real and len(self._times) == _RESETS:
            time.sleep(max(0.0, self._times[0] + _WINDOW - time.monotonic()))
        pauses = list(_PAUSES) if self._times else []
        while True:
            try:
                return open_driver()
            except DriverError as error:
                if not pauses:
                    raise Refusal(DeviceUnavailableError(f"{self._name} could not be opened: {error}")) from None
                time.sleep(pauses.pop(0))
