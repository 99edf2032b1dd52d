"""The checks that linear algebra makes of its arguments, in PyTorch's words. Each takes views or tensors."""

from __future__ import annotations

import torch
from torch import Tensor

from torch_keel.bridge.checks import require
from torch_keel.bridge.dtypes import DTYPES
from torch_keel.bridge.layouts import broadcast
from torch_keel.plans.view import Shape, View

_LAPACK = torch.float32, torch.float64, torch.complex64, torch.complex128


def dtype_of(x: View | Tensor) -> torch.dtype:
    return DTYPES[x.element] if isinstance(x, View) else x.dtype


def matrix(op: str, a: View | Tensor, name: str = "A") -> None:
    dtype = dtype_of(a)
    require(a.ndim >= 2, f"{op}: The input tensor {name} must have at least 2 dimensions.")
    inexact = dtype.is_floating_point or dtype.is_complex
    require(inexact, f"{op}: Expected a floating point or complex tensor as input. Got {dtype}")
    require(dtype in _LAPACK, f"{op}: Low precision dtypes not supported. Got {dtype}: convert it with .float()")


def is_square(op: str, a: View | Tensor, name: str = "A") -> None:
    require(a.ndim >= 2, f"{op}: The input tensor {name} must have at least 2 dimensions.")
    m, n = a.shape[-2:]
    require(m == n, f"{op}: {name} must be batches of square matrices, but they are {m} by {n} matrices")


def square(op: str, a: View | Tensor, name: str = "A") -> None:
    is_square(op, a, name)
    matrix(op, a, name)


def same_dtype(op: str, a: View | Tensor, b: View | Tensor, names: str = "A and B") -> None:
    first, second = dtype_of(a), dtype_of(b)
    require(first == second, f"{op}: Expected {names} to have the same dtype, but found {first} and {second} instead")


def system(op: str, a: View | Tensor, b: View | Tensor, left: bool = True) -> Shape:
    """Gives the shape of the solution of a x = b, or of x a = b."""
    square(op, a)
    same_dtype(op, a, b)
    matrix(op, b, "B")
    sizes = "({}x{} and {}x{})".format(*a.shape[-2:], *b.shape[-2:])
    equation = "AX = B" if left else "XA = B"
    fits = a.shape[-1] == b.shape[-2 if left else -1]
    require(fits, f"{op}: Incompatible shapes of A and B for the equation {equation} {sizes}")
    return (*broadcast(a.shape[:-2], b.shape[:-2]), *b.shape[-2:])


def is_vector(a: View | Tensor, b: View | Tensor) -> bool:
    """Whether a right-hand side is a batch of vectors."""
    return b.ndim == 1 or tuple(b.shape) == tuple(a.shape[:-1])


def raise_for(info: Tensor, op: str) -> None:
    """Waits for a factorisation, and raises LinAlgError for the first matrix that failed."""
    torch._linalg_check_errors(info, op, is_matrix=not info.dim())  # type: ignore[attr-defined]
