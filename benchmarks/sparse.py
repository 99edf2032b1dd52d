"""Times CSR times dense on a power-law graph, and flex attention with a sliding window.

python benchmarks/sparse.py [--devices keel,cuda] [--nodes 1000000] [--tokens 8192]
"""

import argparse
import statistics
import time

import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import torch_keel  # noqa: F401

EDGES_A_NODE = 16
WINDOW = 1024


def milliseconds(step, calls=10, rounds=5):
    """The median over rounds, after two to warm up, each ending with the read of one element."""
    times = []
    for _ in range(2 + rounds):
        start = time.perf_counter()
        for _ in range(calls):
            result = step()
        result[(0,) * result.dim()].item()
        times.append((time.perf_counter() - start) / calls)
    return 1e3 * statistics.median(times[2:])


def power_law_graph(nodes, device):
    """The chance that an edge ends at the node of rank r falls as r^-0.75, at either end."""
    generator = torch.Generator().manual_seed(0)
    ranks = (torch.rand(2, EDGES_A_NODE * nodes, generator=generator) ** 4 * nodes).long().clamp(max=nodes - 1)
    edges = torch.randperm(nodes, generator=generator)[ranks].to(device)
    return torch.sparse_coo_tensor(edges, torch.ones(edges.shape[1], device=device), (nodes, nodes)).to_sparse_csr()


def time_products(nodes, device):
    graph = power_law_graph(nodes, device)
    for features in (16, 64, 256):
        dense = torch.randn(nodes, features, device=device)
        taken = milliseconds(lambda: graph @ dense)
        print(f"{device}: CSR of {graph._nnz()} entries x {features} features: {taken:.2f} ms")


def in_window(batch, head, query, key):
    return (query >= key) & (query - key < WINDOW)


def time_windows(tokens, device):
    positions = torch.arange(tokens, device=device)
    written_out = in_window(0, 0, positions[:, None], positions)
    blocks = create_block_mask(in_window, None, None, tokens, tokens, device=device)
    for features in (64, 128):
        sides = torch.randn(3, 1, 16, tokens, features, device=device).half().unbind()
        plain = milliseconds(lambda: F.scaled_dot_product_attention(*sides, written_out))
        compiled = torch.compile(flex_attention, dynamic=False)
        flex = [milliseconds(lambda: attend(*sides, block_mask=blocks)) for attend in (flex_attention, compiled)]
        print(f"{device}: 16 heads of {features}: {plain:.2f} ms masked, {flex[0]:.2f} flex, {flex[1]:.2f} compiled")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", default="keel")
    parser.add_argument("--nodes", type=int, default=1_000_000)
    parser.add_argument("--tokens", type=int, default=8192)
    options = parser.parse_args()
    for name in options.devices.split(","):
        time_products(options.nodes, name)
    time_windows(options.tokens, "keel")
