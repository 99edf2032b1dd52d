"""The runtime's exceptions."""

from torch_keel.drivers.errors import DriverError


class DeviceLostError(RuntimeError):
    """The driver reset the GPU, and what was on it is gone."""


class DeviceUnavailableError(RuntimeError):
    """There is no such device, or it cannot be opened."""


class Refusal(Exception):
    """Carries an error out from a point at which the runtime's state is whole. The gate raises the error itself.

    Any other exception may have cut a change short, so after it the device counts as lost.
    """

    def __init__(self, error: BaseException) -> None:
        self.error = error


class Interruption(Exception):
    """A wait was cut short, so that a signal's handler can run. The gate then makes the call again."""


class harmless:
    """For code that changes none of the runtime's state, so that whatever it raises is a refusal."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None and not isinstance(error, DriverError | Refusal | Interruption):
            raise Refusal(error) from None


# The layer that knows PyTorch puts torch.OutOfMemoryError here.
out_of_memory: type[Exception] = MemoryError


def in_units(nbytes: float) -> str:
    for unit in ("bytes", "KiB", "MiB"):
        if nbytes < 1024:
            return f"{nbytes:.0f} {unit}"
        nbytes /= 1024
    return f"{nbytes:.2f} GiB"
