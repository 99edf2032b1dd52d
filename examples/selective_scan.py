"""Mamba's selective scan as one kernel, against the same recurrence as a loop in PyTorch.

Each channel of each sequence has a small state, which one invocation keeps in registers from step to step:

    state = exp(delta * a) * state + delta * b * u
    out = sum(c * state)
"""

import argparse
import time

import torch

from torch_keel import language as kl

MOST_STEPS = 2048  # in one launch: an invocation cannot loop for ever, so a longer sequence takes several


@torch.keel.kernel
def scan(out, state, u, delta, a, b, c, *, size):
    sequence, channel = kl.position()
    rates = [a[channel, n] for n in range(size)]
    held = [kl.var(state[sequence, channel, n]) for n in range(size)]
    for t in kl.range(u.shape[1]):
        step, value = delta[sequence, t, channel], u[sequence, t, channel]
        for n in range(size):
            held[n].value = kl.exp(step * rates[n]) * held[n].value + step * value * b[sequence, t, n]
        out[sequence, t, channel] = sum(held[n].value * c[sequence, t, n] for n in range(size))
    for n in range(size):
        state[sequence, channel, n] = held[n].value


def selective_scan(u, delta, a, b, c):
    """u and delta are (batch, length, channels), a is (channels, size), and b and c are (batch, length, size)."""
    out, state = torch.empty_like(u), a.new_zeros(len(u), *a.shape, dtype=torch.promote_types(u.dtype, torch.float32))
    for start in range(0, u.shape[1], MOST_STEPS):
        part, us, deltas, bs, cs = (x[:, start : start + MOST_STEPS] for x in (out, u, delta, b, c))
        scan(part, state, us, deltas, a, bs, cs, grid=state.shape[:2], size=a.shape[1])
    return out


def loop_in_pytorch(u, delta, a, b, c):
    state, outs = 0, []
    for t in range(u.shape[1]):
        step = delta[:, t, :, None]
        state = torch.exp(step * a) * state + step * u[:, t, :, None] * b[:, t, None]
        outs.append((state * c[:, t, None]).sum(-1))
    return torch.stack(outs, 1)


def operands(batch, length, channels, size, device="keel"):
    u, delta = torch.randn(batch, length, channels), torch.rand(batch, length, channels) / 10
    b, c = torch.randn(2, batch, length, size)
    return [x.to(device) for x in (u, delta, -torch.rand(channels, size) - 0.5, b, c)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--length", type=int, default=1024)
    parser.add_argument("--channels", type=int, default=256)
    options = parser.parse_args()
    given, results = operands(4, options.length, options.channels, 16), []
    for function in selective_scan, loop_in_pytorch:
        for _ in range(3):  # the first run compiles
            torch.keel.synchronize()
            start, result = time.perf_counter(), function(*given)
            torch.keel.synchronize()
        print(f"{function.__name__}: {(time.perf_counter() - start) * 1e3:.1f} ms")
        results.append(result)
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
    print("They agree.")
