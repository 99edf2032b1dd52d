import math

import pytest
import torch
import torch.nn.functional as F

from harness import same_as_cpu
from torch_keel.ops.nn import vision


def random_boxes(count):
    corners = torch.rand(count, 2) * 20 - 2
    return torch.cat([corners, corners + torch.rand(count, 2) * 9], 1)


def plain_nms(boxes, scores, threshold):
    shared = (boxes[:, None, 2:].minimum(boxes[:, 2:]) - boxes[:, None, :2].maximum(boxes[:, :2])).relu().prod(2)
    overlaps = shared / (shared.diag()[:, None] + shared.diag() - shared)
    kept = []
    for i in scores.argsort(descending=True, stable=True).tolist():
        if not (overlaps[i, kept] > threshold).any():
            kept.append(i)
    return kept


def plain_roi_align(x, rois, scale, height, width, ratio, aligned):
    results = []
    for image, *box in rois.tolist():
        axes, counts = [], []
        for start, end, bins, size in ((box[1], box[3], height, x.shape[2]), (box[0], box[2], width, x.shape[3])):
            length = (end - start) * scale if aligned else max((end - start) * scale, 1)
            counts.append(ratio if ratio > 0 else math.ceil(length / bins))
            steps = bins * counts[-1]
            at = start * scale - 0.5 * aligned + (torch.arange(steps) + 0.5) * length / steps
            tent = (1 - (at.clamp(0, size - 1)[:, None] - torch.arange(size)).abs()).relu()
            axes.append(tent * ((at >= -1) & (at <= size))[:, None])
        results.append(F.avg_pool2d(axes[0] @ x[int(image)] @ axes[1].T, counts))
    return torch.stack(results)


def random_rois(count):
    return torch.cat([torch.randint(2, (count, 1)), random_boxes(count)], 1)


@pytest.mark.parametrize("count", [0, 40, 700])
def test_nms(count):
    boxes, scores = random_boxes(count), torch.randint(50, (count,)).float()
    assert vision.nms(boxes.to("keel"), scores.to("keel"), 0.4).tolist() == plain_nms(boxes, scores, 0.4)


@pytest.mark.parametrize("ratio, aligned", [(2, False), (-1, True)])
def test_roi_align(ratio, aligned):
    x, rois = torch.randn(2, 3, 9, 11, requires_grad=True), random_rois(6)
    want = plain_roi_align(x, rois, 0.5, 2, 3, ratio, aligned)
    got = vision.roi_align(x.detach().to("keel"), rois.to("keel"), 0.5, 2, 3, ratio, aligned)
    torch.testing.assert_close(got.cpu(), want, rtol=1e-4, atol=1e-5)
    grad = torch.randn_like(want)
    got = vision.roi_align_backward(grad.to("keel"), rois.to("keel"), 0.5, 2, 3, *x.shape, ratio, aligned)
    torch.testing.assert_close(got.cpu(), torch.autograd.grad(want, x, grad)[0], rtol=1e-4, atol=1e-5)


def test_a_region_of_a_missing_image_raises():
    rois = torch.tensor([[2.0, 0, 0, 3, 3]], device="keel")
    with pytest.raises(IndexError, match="names image 2"):
        vision.roi_align(torch.ones(2, 1, 4, 4, device="keel"), rois, 1.0, 2, 2, 2, False).cpu()


def test_through_torchvision():
    ops = pytest.importorskip("torchvision.ops")
    same_as_cpu(ops.nms, random_boxes(300), torch.rand(300), 0.4)
    x = torch.randn(2, 3, 9, 11, requires_grad=True)
    same_as_cpu(ops.roi_align, x, random_rois(6), (2, 3), 0.5, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("name", "options"), [("roi_pool", ()), ("ps_roi_pool", ()), ("ps_roi_align", (-1,))])
def test_torchvisions_other_pools(name, options):
    pool, rois = getattr(pytest.importorskip("torchvision.ops"), name), random_rois(12)
    rois[0, 1:], rois[1, 1:] = 3, torch.tensor([-9, -9, 40, 40])
    x = torch.randn(2, 12, 9, 11, requires_grad=True)
    same_as_cpu(pool, x, rois, (2, 3), 0.5, *options, rtol=1e-4, atol=1e-5)
    same_as_cpu(pool, x, rois[:0], (2, 3), 0.5, *options)


@pytest.mark.parametrize("spread", [0, 2])
def test_torchvisions_deformable_convolution(spread):
    convolve = pytest.importorskip("torchvision.ops").deform_conv2d
    shapes = (2, 6, 7, 6), (2, 36, 4, 6), (4, 3, 3, 2), (4,), (2, 18, 4, 6)
    x, offset, weight, bias, mask = (torch.randn(shape, requires_grad=True) for shape in shapes)
    offset.data *= spread
    options = {"stride": (2, 1), "padding": 1, "dilation": (1, 2), "rtol": 1e-4, "atol": 1e-4}
    same_as_cpu(convolve, x, offset, weight, bias, mask=mask if spread else None, **options)
    with pytest.raises(RuntimeError, match="expected an offset of shape"):
        convolve(x.to("keel"), offset.to("keel"), weight.to("keel"))


def test_torchvision_under_autocast():
    ops = pytest.importorskip("torchvision.ops")
    x, rois = torch.randn(2, 4, 5, 5).half().to("keel"), random_rois(3).to("keel")
    offset, weight = torch.randn(2, 18, 3, 3, device="keel"), torch.randn(2, 4, 3, 3, device="keel")
    calls = [lambda x, pool=pool: pool(x, rois, 2) for pool in (ops.roi_align, ops.roi_pool, ops.ps_roi_pool)]
    for call in [*calls, lambda x: ops.deform_conv2d(x, offset, weight)]:
        with torch.autocast("keel"):
            got = call(x)
        assert got.dtype == torch.float16 and got.equal(call(x.float()).half())
