"""Where the sweep expects something other than the CPU's very answer, and why."""

from fnmatch import fnmatchcase

import torch

UNDEFINED_VALUES = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
UNDEFINED_VALUES |= {"resize_", "resize_as_"}
STAYS_ON_CPU = {"tensor_split": 1}  # the position of an argument that CUDA also wants on the CPU


def _chosen(result, x, k=None, dim=-1, *_, **kwargs):
    """Among equal elements any may be chosen, so indices are judged by what they point at."""
    values, indices = result
    dim = kwargs.get("dim", dim)
    return values, x.gather(dim, indices.unsqueeze(dim) if indices.dim() < x.dim() else indices)


def _magnitudes(result, *_, **__):
    """Each vector is defined up to a factor of modulus one."""
    return result.abs() if isinstance(result, torch.Tensor) else [x.abs() for x in result]


def _singular(result, *_, **__):
    u, s, v = result
    rank = s.shape[-1]
    return s, u.shape, v.shape, u[..., :rank].abs(), v[..., :rank, :rank].abs()


def _spectrum(result, *_, **__):
    """Eigenvalues come in any order, and each vector is defined up to a factor of modulus one."""
    values, vectors = (result, None) if isinstance(result, torch.Tensor) else result
    order = (values.real + 0.37 * values.imag).argsort(-1)
    return values.gather(-1, order), vectors is None or vectors.abs().take_along_dim(order.unsqueeze(-2), -1)


# The part of a result that is the same in every right answer.
UNIQUE_PART = {
    "topk": _chosen,
    "kthvalue": _chosen,
    "argsort": lambda result, x, *args, **kwargs: (
        result if kwargs.get("stable") else _chosen((result.shape, result), x, None, *args, **kwargs)
    ),
    "sort": lambda result, x, *args, **kwargs: (
        result if kwargs.get("stable") else _chosen(result, x, None, *args, **kwargs)
    ),
    "mode": lambda result, x, *args, **kwargs: _chosen(result, x, None, *args, **kwargs),
    "linalg.eig": _spectrum,
    "linalg.eigvals": _spectrum,
    "linalg.eigh": _magnitudes,
    "linalg.svd": _singular,
    "svd": _singular,
}

# Entries that the percentages leave out.
OUT_OF_SCOPE = {
    "jiterator*": "It compiles CUDA source.",
}

# (entries, dtypes, modes, reason): each of the first three is a list of patterns, with spaces between.
KNOWN: list[tuple[str, str, str, str]] = [
    ("special.bessel_* special.airy_ai", "float64", "*", "The CPU's have 6 to 8 right digits; Keel's have 13 or more."),
    (
        "sort msort mode topk",
        "*float16",
        "gradients compile",
        "The CPU's sort is not stable, so it picks others among equals.",
    ),
    ("narrow_copy", "*", "errors", "A bad dimension is an IndexError, as on CUDA."),
    ("narrow_copy *.avg_pool3d", "*", "out", "The CPU ignores the strides of `out`; Keel keeps to them."),
    ("addbmm", "*", "inplace", "The CPU resizes a tensor that is too small for the result; Keel raises."),
    ("_batch_norm_with_update", "*float16", "*", "The saved statistics are float32, as on CUDA."),
    ("*.fractional_max_pool?d", "*float16", "*", "The windows are placed in float32, as on CUDA."),
    (
        "*.interpolate.bi* _upsample_*_aa",
        "uint8",
        "*",
        "The CPU's weights are fixed-point, so a level or two may differ.",
    ),
    ("*.hardsigmoid", "float64", "gradients", "The CPU rounds its slope of 1/6 to float32."),
    (
        "*.linear_cross_entropy.chunked*",
        "*float16",
        "*",
        "PyTorch's own formula keeps more of its steps in float32 on the CPU than on a GPU.",
    ),
    ("matrix_exp", "float16", "*", "The samples overflow, on the CPU too."),
]


def in_scope(name):
    return not any(fnmatchcase(name, pattern) for pattern in OUT_OF_SCOPE)


def reason_for(name, dtype, mode):
    for *columns, reason in KNOWN:
        if all(any(fnmatchcase(x, p) for p in column.split()) for x, column in zip((name, dtype, mode), columns)):
            return reason
    return None
