"""Keeps a connection alive: opens it, journals its calls, and deals with its loss."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterable
from typing import Any, NoReturn, TypeVar

from torch_keel.drivers.adapter import Adapter
from torch_keel.drivers.errors import DriverError
from torch_keel.drivers.interface import Backend
from torch_keel.drivers.limits import Limits
from torch_keel.runtime import errors
from torch_keel.runtime.calls import Call, Place, Write, name_of, written_by
from torch_keel.runtime.connection import Connection
from torch_keel.runtime.errors import DeviceLostError, DeviceUnavailableError, Refusal, in_units
from torch_keel.runtime.launch.pipelines import Pipeline, Pipelines
from torch_keel.runtime.launch.timing import Span
from torch_keel.runtime.memory.allocator import Allocator, NoRoomError
from torch_keel.runtime.recovery.journal import Journal
from torch_keel.runtime.recovery.losses import Losses
from torch_keel.runtime.storage import leases
from torch_keel.runtime.storage.storage import Cause, Storage
from torch_keel.runtime.stream.faults import Faults
from torch_keel.runtime.stream.transfers import Range
from torch_keel.settings import settings

T = TypeVar("T")


class Supervisor:
    """It outlives its connections. Only the gate calls it, and every error that it means to raise is a `Refusal`."""

    def __init__(self, index: int, adapter: Adapter, limits: Limits, backend: Backend) -> None:
        self._index, self._adapter, self._limits, self._backend = index, adapter, limits, backend
        self._name = f"keel:{index}"
        self.pipelines, self.faults = Pipelines(limits, adapter.cache_key), Faults()
        self.counts: Counter[str] = Counter()
        self._warnings: list[str] = []
        self._has_warned_of_spill = self._has_warned_of_clock = False
        self.connection: Connection | None = None
        self.journal: Journal | None = None
        self._losses = Losses(self._name, adapter)
        self._profile: list[Span] | None = None

    @property
    def unwatched(self) -> Connection | None:
        """The connection, if calls may go straight to it. Whoever makes them passes a `DriverError` to `lose`."""
        return None if settings.recover or self.journal or self.faults.gone else self.connection

    def perform(self, call: Call) -> None:
        self.attempt(name_of(call), self._journalled, call)

    def attempt(self, name: str, action: Callable[..., T], *args: Any) -> T:
        """Calls `action(connection, *args)`, and again after each recovery."""
        while True:
            try:
                connection = self.connection or self._connect()
                if not settings.recover:
                    self.journal = None
                elif self.journal is None or self.journal.due(waiting_anyway=False):
                    self.journal = Journal(connection)
                if self.journal:
                    connection.stream.reach(len(self.journal.events))
                    connection.stream.pace.set_caution(self._losses.caution)
                return action(connection, *args)
            except DriverError as error:
                self.lose(name, error)  # whatever fails while recording or submitting takes recorded work with it
            except NoRoomError as error:
                assert self.connection
                self.out_of_memory(self.connection.allocator, name, error.args[0])

    def take_warnings(self) -> list[str]:
        """For the gate to give outside the shelter, since a warning can run the program's own code."""
        if "host_slabs" in self.counts and not self._has_warned_of_spill:
            self._has_warned_of_spill = True
            self._warnings.append(
                f"{self._name} ({self._adapter.name}) is full, so some tensors now live in host memory. Results are "
                "the same, but slower. A smaller batch would avoid this."
            )
        if "clocks_stopped" in self.counts and not self._has_warned_of_clock:
            self._has_warned_of_clock = True
            self._warnings.append(
                f"{self._name} ({self._adapter.name}) times its work as zero, so Keel now uses the host's clock, and "
                "tunes no kernels. Results are the same. KEEL_DISABLE=timestamps does this from the start."
            )
        warnings, self._warnings = self._warnings, []
        return warnings

    def _journalled(self, connection: Connection, call: Call) -> None:
        places = Place(call.storage) if isinstance(call, Write) and not call.storage.blocks else None
        connection.perform(call)
        if self.journal:
            self._losses.worked()
            if places:
                self.journal.note(places)
            self.journal.note(call)

    def download(self, connection: Connection, what: Range) -> None:
        connection.download(what)
        self._losses.progressed()
        if cause := what.storage.spoiled:
            raise Refusal(cause[0](cause[1]))
        if self.journal and self.journal.due(waiting_anyway=True):
            self.journal = Journal(connection)

    def compile(self, connection: Connection, pipelines: Collection[Pipeline]) -> bool:
        self.pipelines.start(pipelines, connection.driver)
        return self.pipelines.are_ready(pipelines)

    def set_profile(self, connection: Connection, spans: list[Span] | None) -> list[Span] | None:
        """Gives the spans that were being gathered."""
        connection.stream.synchronize()
        before, self._profile = self._profile, spans
        connection.launcher.set_profile(spans)
        return before

    def fail(self, call: Call, cause: Cause) -> None:
        """Spoils what a call was to write, since nobody is waiting to be told that it was refused."""

        def settle(connection: Connection) -> None:
            connection.stream.synchronize()  # earlier work must not take the cause for its own
            self.spoil(written_by(call), cause)
            self.journal = self.journal and Journal(connection)

        try:
            if self.connection:
                self.attempt("synchronize", settle)
        finally:
            self.spoil(written_by(call), cause)

    def spoil(self, storages: Iterable[Storage], cause: Cause) -> None:
        for storage in storages:
            self.faults.lose(storage, cause)

    def out_of_memory(self, allocator: Allocator, name: str, needed: int) -> NoReturn:
        error = errors.out_of_memory(
            f"{self._name} is out of memory: {name} needs {in_units(needed)}. {in_units(allocator.held('device'))} is "
            f"in use on the GPU and {in_units(allocator.held('host'))} in host memory, of "
            f"{in_units(allocator.budget('device') + allocator.budget('host'))} in all. "
            "Use a smaller batch, or free tensors that you no longer need."
        )
        raise Refusal(error) from None

    def _connect(self) -> Connection:
        driver = self._losses.reopen(lambda: self._backend.open(self._adapter, self.pipelines.stored()))
        try:
            self.connection = connection = Connection(driver, self._limits, self.pipelines, self.faults, self.counts)
        except DriverError as error:
            driver.close()
            message = f"{self._name} ({self._adapter.name}) could not be opened: {error}"
            raise Refusal(DeviceUnavailableError(message)) from None
        connection.launcher.set_profile(self._profile)
        if self.journal:
            try:
                with self._losses.restoring():
                    self.journal.restore(connection, self.faults, self._losses.suspect, self._losses.caution)
                    self.journal = Journal(connection)
            except (NoRoomError, Refusal) as error:
                self._losses.give_up()
                reason = error.error if isinstance(error, Refusal) else "it has less memory than the one that was lost"
                raise DriverError(f"the new device could not be restored: {reason}") from error
        return connection

    def lose(self, name: str, error: DriverError) -> None:
        """Returns if the next call will restore the device."""
        assert self.connection
        unfinished = self.connection.stream.unfinished()
        ops = [entry.effects.name for batch in unfinished for entry in batch.work()] or [name]
        lost = self._disconnect()
        message, retry = self._losses.record(error, ops, unfinished[0].journal_position, self.journal is not None)
        if retry:
            self._warnings.append(message)
            return
        self._give_up(lost, message)
        raise Refusal(DeviceLostError(message)) from None

    def abandon(self, error: BaseException) -> Cause:
        """After an exception that may have left any state half changed, the journal's included."""
        message = (
            f"{self._name} ({self._adapter.name}) was given up, because {error!r} was raised while Keel was changing "
            "its state. Its tensors are gone; new ones will work. Load a checkpoint to go on."
        )
        self._give_up(self._disconnect(), message)
        return DeviceLostError, message

    def _disconnect(self) -> list[Storage]:
        """Gives the storages that had memory."""
        connection, self.connection = self.connection, None
        lost = [each for each in list(leases.by_number.values()) if each.index == self._index and each.blocks]
        lost += connection.allocator.storages() if connection else ()
        for storage in lost:
            storage.blocks, storage.address, storage.used, storage.written = (), None, 0, 0
        if connection:
            self.pipelines.forget_handles()
            connection.driver.close()
        return lost

    def _give_up(self, lost: list[Storage], message: str) -> None:
        # If the loss came in the middle of a recovery, some storages had not been given their memory back yet.
        lost, self.journal = [*lost, *(self.journal.storages() if self.journal else ())], None
        self.spoil(lost, (DeviceLostError, message))

    def finish(self) -> None:
        """At exit: ends the work in flight, and saves the pipelines."""
        if connection := self.connection:
            connection.stream.wait_always()
            try:
                connection.stream.wait_until(connection.stream.submitted)
            except DriverError:
                return  # nobody is left to read the results
            finally:
                self.pipelines.save()
