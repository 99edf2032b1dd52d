"""Tells someone at a terminal why their program has paused."""

import os

_WORTH_SAYING = 4.0  # seconds, in all
_NOTICE = b"Keel is compiling and tuning kernels for this GPU. They are kept, so the next run will start sooner.\n"
_seconds = 0.0


def note(seconds: float) -> None:
    """Counts time for which tracing, compiling or tuning has held the program up."""
    global _seconds
    before, _seconds = _seconds, _seconds + seconds
    if before <= _WORTH_SAYING < _seconds and os.isatty(2):
        os.write(2, _NOTICE)  # not through `sys.stderr`, which may run the program's own code
