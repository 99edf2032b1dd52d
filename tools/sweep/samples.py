"""The entries of OpInfo, a few varied samples of each, and their copies on another device."""

import contextlib
import functools
import itertools
import random
import unittest
import warnings

import torch
from torch.utils._pytree import tree_leaves, tree_map

_MOST_CANDIDATES = 400


@functools.cache
def entries():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from torch.testing._internal import common_methods_invocations as catalogue

    # This wrapper hides a sample's use of the generator, which is how the sweep knows a random result.
    catalogue.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)
    torch.cuda.is_available = lambda: False  # or some samples would be made there
    return {entry.full_name: entry for entry in catalogue.op_db}


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def map_tensors(function, tree):
    def is_leaf(node):
        return isinstance(node, torch.Size | slice)

    return tree_map(lambda x: function(x) if isinstance(x, torch.Tensor) else x, tree, is_leaf=is_leaf)


def call_of(sample):
    return (sample.input, *sample.args), dict(sample.kwargs)


def _arrangement(x):
    if x.layout == torch.strided:
        return "" if x.is_contiguous() else " strided"
    merged = " coalesced" * (x.is_sparse and x.is_coalesced())
    return f" {x.layout}{merged}, {x.dense_dim()} dense{', empty' * (not x._nnz())}"


def _traits(sample):
    args, kwargs = call_of(sample)
    traits = {("arguments", len(args), *kwargs), ("broadcasts", sample.broadcasts_input)}
    for place, value in (*enumerate(args), *kwargs.items()):
        for x in tensors_in(value):
            traits |= {(place, "rank", x.dim()), (place, "size", min(x.numel(), 2)), (place, x.dtype)}
            traits.add((place, _arrangement(x)))
        if not tensors_in(value):
            traits.add((place, repr(value)))
    return traits


def _made_sparse(x, layout):
    if not isinstance(x, torch.Tensor) or x.layout != torch.strided or (layout != torch.sparse_coo and x.dim() < 2):
        return None
    block = [2 - size % 2 for size in x.shape[:2]] if layout in (torch.sparse_bsr, torch.sparse_bsc) else None
    holey = x.detach().masked_fill(torch.rand(x.shape) < 0.4, 0)
    dense = 0 if layout == torch.sparse_coo else x.dim() - 2
    return holey.to_sparse(layout=layout, blocksize=block, dense_dim=dense).requires_grad_(x.requires_grad)


def _of_layout(entry, dtype, requires_grad, layout):
    """Most entries that take a layout have no samples for it. As in PyTorch's tests, dense ones are converted."""
    if layout != torch.strided:
        with contextlib.suppress(NotImplementedError, unittest.SkipTest):
            yield from entry.sample_inputs_sparse(layout, "cpu", dtype, requires_grad=requires_grad)
            return
    for sample in entry.sample_inputs("cpu", dtype, requires_grad=requires_grad):
        if layout != torch.strided:
            sample.input = _made_sparse(sample.input, layout)
        if layout == torch.strided or sample.input is not None:
            yield sample


def varied(entry, dtype, count, seed, requires_grad=False, layout=torch.strided):
    """Up to `count` samples, each chosen for showing the most that those before it did not."""
    torch.manual_seed(seed)
    made = itertools.islice(_of_layout(entry, dtype, requires_grad, layout), _MOST_CANDIDATES)
    left = [(s, _traits(s)) for s in made]
    random.Random(f"{seed} {entry.full_name} {dtype} {requires_grad}").shuffle(left)
    # The first is never empty or a single number, since some modes take only a sample or two.
    left.sort(key=lambda pair: any(x.numel() < 2 for x in tensors_in(pair[0].input)))
    chosen, seen = [], set()
    while left and len(chosen) < count:
        best = max(range(len(left)), key=lambda i: len(left[i][1] - seen)) if chosen else 0
        sample, traits = left.pop(best)
        chosen.append(sample)
        seen |= traits
    return chosen


def copied(call, device):
    """The same arguments on a device: with their strides, offsets, lazy bits and shared memory."""
    storages, tensors = {}, {}

    def copy(x):
        if x.is_meta:
            return x
        if id(x) not in tensors and x.layout != torch.strided:
            tensors[id(x)] = x.detach().to(device, copy=True).requires_grad_(x.requires_grad)
        if id(x) not in tensors:
            key = (x.untyped_storage()._cdata, x.dtype)
            if key not in storages:
                storages[key] = torch.empty(0, dtype=x.dtype).set_(x.untyped_storage()).to(device, copy=True)
            y = storages[key].as_strided(x.shape, x.stride(), x.storage_offset())
            y = y.conj() if x.is_conj() else y
            tensors[id(x)] = (torch._neg_view(y) if x.is_neg() else y).detach().requires_grad_(x.requires_grad)
        return tensors[id(x)]

    args, kwargs = map_tensors(copy, call)
    return args, kwargs | ({"device": device} if "device" in kwargs else {})


def with_gaps(x):
    """The same values, with the axes in reverse order in memory, a gap after each element, and an offset."""
    if _arrangement(x) or not x.dim():
        return x
    poison = float("nan") if x.is_floating_point() or x.is_complex() else 1
    wide = torch.full((*reversed(x.shape), 2), poison, dtype=x.dtype)
    return wide[..., 1].permute(*reversed(range(x.dim()))).copy_(x.detach())


def widened(call):
    """The same arguments at a higher precision."""
    wider = {torch.float32: torch.float64, torch.complex64: torch.complex128}
    wider |= {torch.float16: torch.float64, torch.bfloat16: torch.float64}
    args, kwargs = map_tensors(
        lambda x: x.detach().to(wider.get(x.dtype, x.dtype)).requires_grad_(x.requires_grad), call
    )
    return args, {key: wider.get(value, value) if key == "dtype" else value for key, value in kwargs.items()}


def describe(call):
    def brief(x):
        layout = x.stride() if _arrangement(x) == " strided" else _arrangement(x)
        return f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}{layout}"

    args, kwargs = map_tensors(brief, call)
    return ", ".join([*map(str, args), *(f"{key}={value}" for key, value in kwargs.items())]).replace("'", "")
