"""What a driver can report, in terms that do not depend on Vulkan."""


class DriverError(RuntimeError):
    """A driver call failed."""


class DriverLostError(DriverError):
    """The device is gone, and every object made on it."""


class DriverMemoryError(DriverError):
    """The driver found no memory for a request."""


class NoDriverError(DriverError):
    """There is no loader, or no driver behind it."""
