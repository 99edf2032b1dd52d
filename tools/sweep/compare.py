"""What counts as the CPU's answer."""

import torch
from torch.utils._pytree import tree_leaves

# Relative to the element, plus a tenth of this relative to the largest element, for sums that cancel.
TOLERANCE = {torch.float16: 2e-3, torch.bfloat16: 1.6e-2, torch.float32: 2e-5, torch.float64: 1e-9}
TOLERANCE |= {torch.complex32: 2e-3, torch.complex64: 2e-5, torch.complex128: 1e-9}
_TIMES_THE_CPUS_ERROR = 4


class Mismatch(Exception):
    def __init__(self, status, message):
        super().__init__(message)
        self.status = status


def _exactly(x):
    return x.detach().to(torch.complex128 if x.is_complex() else torch.float64).resolve_conj()


def _largest(x):
    return x.abs().nan_to_num(0, 0, 0).max().item() if x.numel() else 0


def _close(got, want, dtype, slack=0):
    got, want, tolerance = _exactly(got), _exactly(want), TOLERANCE[dtype]
    # Arithmetic on a GPU may flush denormals.
    floor = slack + tolerance / 10 * min(max(_largest(want), 1), 1000)
    close = torch.isclose(got, want, rtol=tolerance, atol=floor, equal_nan=True)
    return close | (~got.isfinite() & ~want.isfinite()) if got.is_complex() else close


def _wrong_elements(got, want, precise, dtype):
    """An element may be near the CPU's, or about as near as the CPU is to a more precise answer."""
    if want.dtype not in TOLERANCE:
        return got != want
    dtype = max(want.dtype, dtype, key=lambda each: TOLERANCE.get(each, 0))
    wrong = ~_close(got, want, dtype)
    if wrong.any() and (truth := precise()) is not None and truth.shape == want.shape:
        slack = _TIMES_THE_CPUS_ERROR * _largest(_exactly(want) - _exactly(truth))
        wrong &= ~_close(got, truth, dtype, slack)
    return wrong


def _strides(x):
    return [stride for stride, size in zip(x.stride(), x.shape) if size > 1 and x.numel()]


def compare(got, want, precise, dtype, values=True, strides=True):
    """Raises Mismatch. `precise()` gives the results from wider inputs, or None."""
    got, want = tree_leaves(got), tree_leaves(want)
    if len(got) != len(want):
        raise Mismatch("wrong", f"{len(got)} results, not {len(want)}")
    for i, (ours, theirs) in enumerate(zip(got, want)):
        if not isinstance(theirs, torch.Tensor) or not isinstance(ours, torch.Tensor):
            if type(ours) is not type(theirs) or (values and ours != theirs and theirs == theirs):
                raise Mismatch("wrong", f"result {i} is {ours}, not {theirs}")
            continue
        if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            raise Mismatch(
                "wrong", f"result {i} is {ours.dtype}{list(ours.shape)}, not {theirs.dtype}{list(theirs.shape)}"
            )
        if ours.layout != theirs.layout:
            raise Mismatch("wrong", f"result {i} is {ours.layout}, not {theirs.layout}")
        ours, theirs = ours.detach().cpu().to_dense(), theirs.detach().to_dense()

        def truth():
            results = tree_leaves(precise())
            return results[i].to_dense() if len(results) == len(want) and results[i] is not None else None

        if values and (wrong := _wrong_elements(ours, theirs, truth, dtype)).any():
            at = tuple(wrong.nonzero()[0].tolist())
            count = f"{int(wrong.sum())} of {wrong.numel()} differ"
            raise Mismatch("wrong", f"result {i}{list(at)} is {ours[at].item()}, not {theirs[at].item()}; {count}")
    for i, (ours, theirs) in enumerate(zip(got, want) if strides else ()):
        if isinstance(theirs, torch.Tensor) and theirs.layout == torch.strided and _strides(ours) != _strides(theirs):
            raise Mismatch("strides", f"result {i} has strides {ours.stride()}, not {theirs.stride()}")
