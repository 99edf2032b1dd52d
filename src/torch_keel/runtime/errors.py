"""The runtime's exceptions."""


class DeviceLostError(RuntimeError):
    """The driver reset the GPU, and what was on it is gone."""


class DeviceUnavailableError(RuntimeError):
    """There is no such device, or it cannot be opened."""


# The layer that knows PyTorch puts torch.OutOfMemoryError here.
out_of_memory: type[Exception] = MemoryError


def in_units(nbytes: float) -> str:
    for unit in ("bytes", "KiB", "MiB"):
        if nbytes < 1024:
            return f"{nbytes:.0f} {unit}"
        nbytes /= 1024
    return f"{nbytes:.2f} GiB"
