"""What a worker runs. One that is spawned, as on Windows, could not import it from `__main__`."""

import functools
import traceback
from dataclasses import replace

from tools.sweep import modes
from torch_keel.drivers import limits
from torch_keel.runtime import devices


def check(options, *case):
    if options.checked:
        _use_checked_lowering()
    try:
        return modes.check(*case, options.samples, options.seed, options.verbose)
    except Exception:
        return "error", f"making samples: {traceback.format_exc().splitlines()[-1]}"


@functools.cache
def _use_checked_lowering():
    devices.configure = lambda adapter: (adapter, replace(limits.limits_of(adapter), checked=True))
