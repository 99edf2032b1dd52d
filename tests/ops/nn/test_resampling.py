from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from harness import run_planner, same_as_cpu
from torch_keel import lang as k
from torch_keel.kernels.general.coordinates import Strided
from torch_keel.kernels.general.elementwise import generate
from torch_keel.kernels.nn import spreading
from torch_keel.kernels.nn.grid_sampling import Sampler, image_gradient
from torch_keel.plans.view import View
from torch_keel.runtime.tuning.tuner import Tuner

CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def image(*shape):
    return torch.randn(shape, requires_grad=True)


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate"])
@pytest.mark.parametrize("shape, pads", [((3, 5), (4, 2)), ((2, 3, 5, 6), (3, -2, -1, 4)), ((2, 3, 4, 3), (2,) * 6)])
def test_pad(mode, shape, pads):
    same_as_cpu(F.pad, image(*shape), pads, mode, strides=True)


def test_a_single_column_is_replicated():
    same_as_cpu(F.pad, image(2, 3, 1), (3, 2), "replicate")


@pytest.mark.parametrize("size", [(11, 17), (3, 2), (1, 40)])
@pytest.mark.parametrize(
    "options",
    [
        {"mode": "nearest"},
        {"mode": "nearest-exact"},
        {"mode": "bilinear"},
        {"mode": "bicubic", "align_corners": True},
        {"mode": "bilinear", "antialias": True},
        {"mode": "bicubic", "antialias": True},
    ],
    ids=str,
)
def test_interpolate(size, options):
    same_as_cpu(F.interpolate, image(2, 3, 7, 9), size, **options, **CLOSE)


def test_interpolate_by_whole_factors():
    same_as_cpu(F.interpolate, image(2, 3, 7, 9), scale_factor=(2, 4), **CLOSE)


def test_interpolate_keeps_channels_last_and_the_given_factor():
    x = image(2, 4, 5, 5, 3).detach().contiguous(memory_format=torch.channels_last_3d).requires_grad_()
    same_as_cpu(F.interpolate, x, scale_factor=1.7, mode="trilinear", strides=True, **CLOSE)


def test_one_pixel_gathers_more_gradients_than_a_loop_may_hold():
    same_as_cpu(F.interpolate, image(1, 1, 1), 70_000, mode="linear", rtol=1e-3, atol=1e-2)


def test_bytes_are_within_one_level():
    x = torch.randint(256, (1, 3, 20, 20), dtype=torch.uint8)
    same_as_cpu(F.interpolate, x, (7, 9), mode="bilinear", antialias=True, rtol=0, atol=1)


@pytest.mark.parametrize(
    "mode, padding, corners",
    [("bilinear", "zeros", False), ("nearest", "border", True), ("bicubic", "reflection", False)],
)
def test_grid_sample(mode, padding, corners):
    same_as_cpu(F.grid_sample, image(2, 3, 5, 6), image(2, 4, 7, 2), mode, padding, corners, **CLOSE)


def test_grid_sample_of_volumes_with_a_deterministic_gradient():
    torch.use_deterministic_algorithms(True)
    try:
        same_as_cpu(F.grid_sample, image(2, 2, 3, 4, 5), image(2, 3, 2, 4, 3), "bilinear", "reflection", True, **CLOSE)
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_wild_grid_reads_nothing_outside_the_image():
    grid = torch.tensor([1e30, -1e30, float("inf"), float("nan"), 3e9, 0]).view(1, 1, 3, 2)
    same_as_cpu(F.grid_sample, torch.randn(1, 2, 4, 4), grid, "nearest", "zeros", False)


def test_unfold_and_fold():
    same_as_cpu(F.unfold, image(2, 3, 9, 8), (3, 2), (2, 1), (1, 2), (2, 3))
    same_as_cpu(F.fold, image(12, 16), (5, 5), 2)
    same_as_cpu(torch.Tensor.unfold, image(3, 20, 2), 1, 7, 3)
    same_as_cpu(torch.ops.aten.unfold_backward, torch.randn(1, 5, 4), [3, 12], 1, 4, 2)


def test_uneven_max_pooling():
    same_as_cpu(F.adaptive_max_pool2d, image(2, 3, 10, 7), (4, 9), return_indices=True)
    same_as_cpu(F.adaptive_max_pool3d, torch.full((2, 4, 4, 4), float("nan")), 2, return_indices=True)
    samples = torch.rand(2, 3, 2)
    same_as_cpu(F.fractional_max_pool2d, image(2, 3, 11, 9), (3, 2), (5, 4), None, True, _random_samples=samples)


def test_unpool():
    values, indices = F.max_pool2d(torch.randn(2, 3, 6, 6), 2, return_indices=True)
    same_as_cpu(F.max_unpool2d, values.requires_grad_(), indices, 2)
    with pytest.raises(RuntimeError, match="out of bounds"):
        F.max_unpool2d(values.to("keel"), (indices + 36).to("keel"), 2).cpu()


@pytest.mark.parametrize(
    "bad",
    [
        lambda x: F.pad(x, (4, 0, 0, 0), "reflect"),
        lambda x: F.pad(x, (-5, 2)),
        lambda x: F.interpolate(x, (0, 3)),
        lambda x: F.interpolate(x.long(), 3, mode="bilinear"),
        lambda x: F.unfold(x, 5),
        lambda x: F.grid_sample(x, x, align_corners=True),
    ],
)
def test_bad_geometry_raises_as_on_the_cpu(bad):
    for device in ("cpu", "keel"):
        with pytest.raises(RuntimeError):
            bad(torch.ones(1, 1, 4, 4, device=device))


@pytest.mark.parametrize("mode", ["bilinear", "nearest"])
def test_a_volume_is_zero_at_an_infinite_point(mode):
    x, grid = torch.randn(1, 2, 3, 3, 3), torch.rand(1, 1, 1, 3, 3)
    grid[..., 0, 0], grid[..., 1, 2] = float("inf"), -float("inf")
    same_as_cpu(F.grid_sample, x.requires_grad_(), grid.requires_grad_(), mode, align_corners=False)


def test_the_nearest_pixel_gives_its_grid_no_gradient_even_if_infinite():
    x, grid = torch.full((1, 1, 2, 2), float("inf")), torch.rand(1, 2, 2, 2).requires_grad_()
    same_as_cpu(F.grid_sample, x, grid, "nearest", align_corners=False)


def test_adaptive_max_pooling_of_a_lone_image_with_no_channels():
    same_as_cpu(F.adaptive_max_pool2d, torch.empty(0, 4, 4), 2)


def test_a_few_points_are_spread_over_more_pixels_than_32_bits_can_number():
    """The images would take 16 GiB, so only the launch that numbers the pixels is run."""
    side = 2**16

    def last_pixel(plan, grid, grad):
        launches = []
        with (
            mock.patch.object(spreading, "generate", lambda *args, **kwargs: launches.append(args)),
            mock.patch.object(Tuner, "require_room"),  # the machine need not have that much free
        ):
            images = View(0, k.float32, (1, 1, side, side), (0, 0, 0, 0))
            sampler = Sampler(Strided.of(grid), (side, side), "nearest", "zeros", True)
            image_gradient(plan.trial(), images, grad, sampler, repeatable=True)
        ((_, function, outputs, *args),) = launches
        results = [plan.empty(each.shape, each.element) for each in outputs]
        generate(plan, function, results, *args)
        return results[0]

    assert run_planner(last_pixel, torch.ones(1, 1, 1, 2), torch.ones(1, 1, 1, 1)).item() == side * side - 1
