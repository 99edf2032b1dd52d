"""Runs an op's trials on the device, and says how each went."""

import torch

from tools.aten import calls
from tools.aten.fillings import blanks_in
from tools.sweep.compare import Mismatch, compare
from torch_keel.lang.kernel import KernelBugError

STATUSES = ("crash", "wrong", "lenient", "refused", "ok", "skipped")  # the worst first
# A planner that trips over an argument raises one of these.
_ACCIDENTS = (AssertionError, AttributeError, LookupError, TypeError, ArithmeticError, NameError, StopIteration)


def _defined(got, want):
    """Both values, with zeros where the CPU wrote nothing."""
    if not (isinstance(got, torch.Tensor) and isinstance(want, torch.Tensor) and got.shape == want.shape):
        return got, want
    if got.dtype != want.dtype:
        return got, want
    if want.dtype is torch.bool:  # the CPU reads any byte but zero as true
        return got, want.view(torch.uint8) != 0
    if want.is_floating_point() and want.itemsize == 1:
        got, want = got.float(), want.float()
    elif not (want.dtype.is_signed or want.dtype is torch.uint8):  # the wide unsigned dtypes have few ops
        got, want = got.long(), want.long()
    is_float = want.is_floating_point() or want.is_complex()
    unwritten = want.isnan() if is_float else want == torch.iinfo(want.dtype).max
    return got.masked_fill(unwritten, 0), want.masked_fill(unwritten, 0)


def _difference(got, want, filling):
    if len(got) != len(want):
        return f"{len(got)} values, not {len(want)}"
    halves = any(x.dtype is torch.float16 for x in blanks_in(filling))
    pairs = [_defined(*pair) for pair in zip(got, want) if pair[1] is not None]
    try:  # loosely: the OpInfo sweep judges rounding
        compare(
            [x for x, _ in pairs],
            [x for _, x in pairs],
            lambda: None,
            torch.bfloat16 if halves else torch.float16,
            strides=False,
        )
    except Mismatch as mismatch:
        return str(mismatch)
    return None


def _judge(got, want, filling):
    said = f"{got.error.__name__}: {got.message[:160]}" if got.error else ""
    if got.error is KernelBugError:
        return "crash", said
    if got.error and issubclass(got.error, _ACCIDENTS) and got.error not in (want.error, IndexError):
        return "wrong", said
    if got.error:
        is_mixed = any(x.on_cpu for x in blanks_in(filling))
        return ("ok", "") if want.error or is_mixed else ("refused", said)
    if want.error:
        lacks_kernel = "not implemented for" in want.message or "'CPU' backend" in want.message
        return ("ok", "") if lacks_kernel else ("lenient", f"the CPU raises {want.message[:160]}")
    difference = want.values is not None and got.values is not None and _difference(got.values, want.values, filling)
    return ("wrong", difference) if difference else ("ok", "")


def verdicts(op, trials, verbose=False):
    for filling, want in trials:
        shown = ", ".join(f"{name}={value}" for name, value in filling.items() if value is not ...)
        if verbose:
            print(f"{op.name()}({shown})", flush=True)
        torch.keel.fallbacks(reset=True)
        with torch.keel.configure(fallback="allow"):
            status, detail = _judge(calls.attempt(op, filling, "keel"), want, filling)
        if torch.keel.fallbacks():  # a refusal must get through the same C++ code
            with torch.keel.configure(fallback="error"):
                calls.attempt(op, filling, "keel")
        if verbose and detail:
            print(f"    {status}: {detail}", flush=True)
        yield status, detail and f"{detail} <- {shown}"
