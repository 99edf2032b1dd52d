"""Solves a million random linear systems in one call, and checks every solution on the CPU in float64."""

import argparse
import time

import torch

import torch_keel  # noqa: F401

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--device", default="keel")
parser.add_argument("--systems", type=int, default=2**20)
parser.add_argument("--unknowns", type=int, default=12)
args = parser.parse_args()

torch.manual_seed(0)
a, b = torch.randn(args.systems, args.unknowns, args.unknowns), torch.randn(args.systems, args.unknowns, 1)
on_device = a.to(args.device), b.to(args.device)

for call in ("first call, which compiles", "second call"):
    start = time.perf_counter()
    x = torch.linalg.solve(*on_device)  # waits for the result, to raise if a matrix is singular
    print(f"{call}: {(time.perf_counter() - start) * 1e3:,.2f} ms")


def backward_errors(a, b, x):
    """By how much, relative to its size, each matrix must change for the solution to be exact."""
    a, b, x = a.double(), b.double(), x.double()
    return (a @ x - b).norm(dim=(1, 2)) / (a.norm(dim=(1, 2)) * x.norm(dim=(1, 2)))


errors = torch.cat([backward_errors(*part) for part in zip(*(each.split(2**16) for each in (a, b, x.cpu())))])
right = int((errors < 1e-6).sum())
print(f"{right:,} of {args.systems:,} systems are right; the worst backward error is {errors.max():.1e}")
raise SystemExit(right != args.systems)
