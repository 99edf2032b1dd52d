"""A fused RMS norm and its gradient, as kernels of your own. docs/kernels.md explains the language."""

import torch

from torch_keel import language as kl


@torch.keel.kernel(group_size=(256, 128, 64, 512))
def normalize(out, scales, x, weight, eps):
    (row,), squares = kl.position(), kl.var(0.0)
    for i in kl.group_range(x.shape[1]):
        squares.value += x[row, i] ** 2
    scales[row] = scale = kl.rsqrt(kl.group_sum(squares.value) / x.shape[1] + eps)
    for i in kl.group_range(x.shape[1]):
        out[row, i] = x[row, i] * scale * weight[i]


@torch.keel.kernel(group_size=(256, 128, 64, 512))
def gradient(out, grad, x, weight, scales):
    (row,), products = kl.position(), kl.var(0.0)
    for i in kl.group_range(x.shape[1]):
        products.value += grad[row, i] * weight[i] * x[row, i]
    shared = kl.group_sum(products.value) * scales[row] ** 2 / x.shape[1]
    for i in kl.group_range(x.shape[1]):
        out[row, i] = (grad[row, i] * weight[i] - x[row, i] * shared) * scales[row]


class RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, eps):
        out, scales = torch.empty_like(x), x.new_empty(len(x), dtype=torch.promote_types(x.dtype, torch.float32))
        normalize(out, scales, x, weight, eps, grid=len(x))
        ctx.save_for_backward(x, weight, scales)
        return out

    @staticmethod
    def backward(ctx, grad):
        x, weight, scales = ctx.saved_tensors
        gradient(out := torch.empty_like(x), grad, x, weight, scales, grid=len(x))
        return out, (grad * (x * scales[:, None])).sum(0), None


def rms_norm(x, weight, eps=1e-6):
    return RMSNorm.apply(x.reshape(-1, x.shape[-1]), weight, eps).reshape(x.shape)


if __name__ == "__main__":
    x = torch.randn(8, 64, 1000, device="keel", requires_grad=True)
    weight = torch.rand(1000, device="keel", requires_grad=True)
    seed, outs = torch.randn_like(x), (rms_norm(x, weight), torch.nn.functional.rms_norm(x, [1000], weight, 1e-6))
    results = [(out, *torch.autograd.grad(out, (x, weight), seed)) for out in outs]
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    print("The norm and its gradients agree with PyTorch's.")
