"""An op's trials, and what the CPU makes of each.

Many of the CPU's kernels trust their arguments, and crash or spoil memory on bad ones. So they run in a forked child.
When that dies it is started again, and leaves out the call that killed it.
"""

import faulthandler
import itertools
import multiprocessing
import os
import random
import signal
import traceback

import torch
import torch.fx.experimental.symbolic_shapes  # a backward pass needs it, and each child would import it again

from tools.aten import calls, fillings
from tools.aten.modes import MODES

_SECONDS_A_CALL = 3
_OWN_FAULT = 99  # a child's status when this tool, and not the CPU's kernel, has failed
_MOST_CRASHES = 12  # past this, the search for fillings stops early


def _trials(op, modes, count, seed, current, fatal):
    numbers = itertools.count()

    def guarded(function):
        """Every call has a number, which is the same in each child."""
        current.value = next(numbers)
        signal.alarm(_SECONDS_A_CALL)
        return None if current.value in fatal else function()

    def refusal_of(filling):
        if len(fatal) >= _MOST_CRASHES and current.value >= fatal[_MOST_CRASHES - 1]:
            return "the CPU crashes"
        outcome = guarded(lambda: calls.attempt(op, filling, "cpu"))
        return "the CPU crashes" if outcome is None else outcome.message if outcome.error else None

    taken, refused = fillings.search(op, random.Random(f"{seed} {op.name()}"), refusal_of, count)
    found = {}
    for mode in modes:
        distinct = {repr(each): each for each in guarded(lambda: list(MODES[mode](op, taken, refused))) or ()}
        outcomes = [(each, guarded(lambda: calls.attempt(op, each, "cpu"))) for each in distinct.values()]
        found[mode] = [pair for pair in outcomes if pair[1] is not None]
    return found


def _be_the_child(path, *args):
    errors = os.dup(2)
    try:
        faulthandler.disable()
        for stream in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        # Memory that an op leaves unwritten then holds NaN or the largest integer, and is not compared.
        torch._C._set_deterministic_algorithms(True, warn_only=True)
        torch.save(_trials(*args), path, pickle_protocol=4)
        os._exit(0)
    except Exception:
        os.write(errors, traceback.format_exc().encode())
    finally:
        os._exit(_OWN_FAULT)


def write_trials(path, op, modes, count, seed):
    """Saves, for each mode, pairs of a filling and its outcome. There are none if the CPU crashes too often to tell."""
    current, fatal = multiprocessing.RawValue("q", 0), []
    while len(fatal) < 4 * _MOST_CRASHES:
        if not (child := os.fork()):
            _be_the_child(path, op, modes, count, seed, current, fatal)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if status == 0:
            return
        if status == _OWN_FAULT:
            raise RuntimeError(f"the search for {op.name()}'s arguments failed: see above")
        fatal.append(current.value)
    torch.save({}, path)
