"""`ctc_loss`."""

from __future__ import annotations

import itertools
import math
from typing import Any

import torch
from torch import Tensor

from torch_keel.bridge.checks import expect_floats
from torch_keel.bridge.planning import operation
from torch_keel.bridge.registry import direct
from torch_keel.kernels.general.coordinates import power_of_two
from torch_keel.kernels.general.elementwise import contiguous
from torch_keel.kernels.nn import ctc as kernels
from torch_keel.plans.plan import Plan
from torch_keel.plans.view import View


def _batch(
    plan: Plan, log_probs: View, targets: View, lengths: View, longest: int, states: int, blank: int
) -> kernels.Batch:
    expect_floats("ctc_loss", log_probs)
    labels = kernels.labels_of(plan, contiguous(plan, targets), lengths, states, blank, log_probs.shape[2])
    return kernels.Batch(log_probs.transpose(0, 1), labels, lengths, longest)


def _plan_forward(plan: Plan, log_probs: View, *rest: Any) -> tuple[View, View]:
    batch = _batch(plan, log_probs, *rest)
    out, paths = plan.empty(log_probs.shape[1:2], log_probs.element), kernels.log_paths(plan, batch, backward=False)
    kernels.losses(plan, out, paths, batch)
    return out, paths


def _plan_shares(plan: Plan, paths: View, loss: View, *rest: Any) -> tuple[View, View]:
    batch = _batch(plan, *rest)
    return kernels.shares(plan, paths, loss, batch), batch.labels


_forward, _shares = operation(_plan_forward, "ctc_loss"), operation(_plan_shares, "ctc_loss_backward")


def _lengths(log_probs: Tensor, targets: Tensor, times: Any, counts: Any, blank: int) -> tuple[Tensor, int, int]:
    """Each sample's times, states and first target, on the device; a bound on the times; and the most states."""
    times, counts = (each.tolist() if isinstance(each, Tensor) else list(each) for each in (times, counts))

    def require(holds: bool, what: str) -> None:
        if not holds:
            shapes = f"log_probs has shape {list(log_probs.shape)}, and targets {list(targets.shape)}"
            raise RuntimeError(f"ctc_loss: {what}; {shapes}")

    require(log_probs.dim() == 3 and targets.dim() in (1, 2), "expected 3 dimensions, and 1 or 2")
    require(log_probs.numel() > 0, "log_probs tensor must not be empty")
    require(targets.dtype in (torch.int32, torch.int64), f"targets must be int32 or int64, not {targets.dtype}")
    longest, samples, classes = log_probs.shape
    require(0 <= blank < classes, f"blank must be in label range, but is {blank}")
    require(len(times) == len(counts) == samples, "input_lengths and target_lengths must be of size batch_size")
    require(min(times + counts) >= 0 and max(times) <= longest, f"lengths must be from 0 to {longest}")
    if targets.dim() == 1:
        require(sum(counts) == len(targets), f"target_lengths add up to {sum(counts)}")
        starts = list(itertools.accumulate(counts, initial=0))
    else:
        require(len(targets) == samples and max(counts) <= targets.shape[1], f"the longest target is {max(counts)}")
        starts = [sample * targets.shape[1] for sample in range(samples)]
    rows = [(time, 2 * count + 1, start) for time, count, start in zip(times, counts, starts)]
    bound = min(longest, power_of_two(max(*times, 1024)))  # coarse, so that batches share their plans
    return torch.tensor(rows, device="cpu").to(log_probs.device), bound, 2 * max(counts) + 1


@direct("_ctc_loss", "_ctc_loss.Tensor")
def ctc_loss(log_probs: Tensor, targets: Tensor, times: Any, counts: Any, blank: int = 0, _: bool = False) -> Any:
    return _forward(log_probs, targets, *_lengths(log_probs, targets, times, counts, blank), blank)


@direct("_ctc_loss_backward", "_ctc_loss_backward.Tensor")
def ctc_loss_backward(
    grad: Tensor,
    log_probs: Tensor,
    targets: Tensor,
    times: Any,
    counts: Any,
    loss: Tensor,
    paths: Tensor,
    blank: int,
    zero_infinity: bool = False,
) -> Tensor:
    lengths, *sizes = _lengths(log_probs, targets, times, counts, blank)
    shares, labels = _shares(paths, loss, log_probs, targets, lengths, *sizes, blank)
    shares = shares.transpose(0, 1)
    slopes = log_probs.to(shares.dtype).exp().scatter_add_(2, labels.expand_as(shares), -shares)
    impossible = loss == math.inf
    unused = torch.arange(len(log_probs), device=grad.device)[:, None] >= lengths[:, 0]
    slopes = slopes * grad.masked_fill(impossible, math.nan)[:, None]
    return slopes.masked_fill_((unused | impossible if zero_infinity else unused)[..., None], 0).to(log_probs.dtype)
