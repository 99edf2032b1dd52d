"""Embeds a tree in the Poincaré ball by Riemannian SGD (Nickel and Kiela, 2017).

Loader threads build each batch on the device, from many small tensors, while the main thread trains.
"""

import argparse
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import torch

import torch_keel  # noqa: F401

EDGE = 1 - 1e-4  # points are kept this far inside the ball, where distances are finite


def relatives(branching, depth):
    """For a complete tree, a matrix that says of each two nodes whether one is an ancestor of the other."""
    nodes = sum(branching**level for level in range(depth + 1))
    is_ancestor = torch.zeros(nodes, nodes, dtype=torch.bool)
    for node in range(1, nodes):
        parent = (node - 1) // branching
        is_ancestor[node] = is_ancestor[parent]
        is_ancestor[node, parent] = True
    return is_ancestor | is_ancestor.T


def distance(u, v):
    stretch = (1 - u.square().sum(-1)) * (1 - v.square().sum(-1))
    return torch.acosh((1 + 2 * (u - v).square().sum(-1) / stretch).clamp(min=1 + 1e-6))


def make_batch(pairs, strangers, seed, args):
    """One row for each pair: a node, its relative, and nodes that are no relatives of it."""
    negatives = torch.multinomial(
        strangers[pairs[:, 0]], args.negatives, True, generator=torch.Generator().manual_seed(seed)
    )
    return torch.cat([row[None].to(args.device) for row in torch.cat([pairs, negatives], 1)])


def prefetch(pool, jobs, ahead):
    pending = deque()
    for job in jobs:
        pending.append(pool.submit(make_batch, *job))
        if len(pending) > ahead:
            yield pending.popleft().result()
    yield from (future.result() for future in pending)


@torch.no_grad()
def riemannian_step(points, rate):
    points -= rate * (1 - points.square().sum(1, keepdim=True)).square() / 4 * points.grad
    points *= (EDGE / points.norm(dim=1, keepdim=True)).clamp(max=1)
    points.grad = None


def mean_rank(points, pairs, strangers):
    """The mean place of a node's relative among that node's strangers, by distance. The best is 1."""
    distances = distance(points[:, None], points[None]).detach().cpu()
    nodes, kin = pairs.T
    closer = distances[nodes] < distances[nodes, kin, None]
    return 1 + (closer * strangers[nodes]).sum(1).mean().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="keel")
    options = {"branching": 3, "depth": 4, "dimensions": 5, "epochs": 40, "batch": 64, "negatives": 10, "threads": 4}
    for name, default in options.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    if args.branching < 2 or min(getattr(args, name) for name in options) < 1:
        parser.error("--branching must be at least 2, and the other numbers at least 1")

    torch.manual_seed(0)
    related = relatives(args.branching, args.depth)
    strangers = (~related).float().fill_diagonal_(0)
    pairs = related.nonzero()
    pairs = pairs[pairs[:, 0] > 0]  # every node is related to the root, so it has none to be pushed away from
    points = torch.empty(len(related), args.dimensions).uniform_(-1e-3, 1e-3).to(args.device).requires_grad_()

    print(f"{len(related)} nodes, {len(pairs)} pairs, mean rank {mean_rank(points, pairs, strangers):.2f}")
    with ThreadPoolExecutor(args.threads) as pool:
        for epoch in range(1, args.epochs + 1):
            chunks = pairs[torch.randperm(len(pairs))].split(args.batch)
            jobs = [(chunk, strangers, int(torch.randint(2**62, ())), args) for chunk in chunks]
            for rows in prefetch(pool, jobs, 2 * args.threads):
                chosen = torch.nn.functional.embedding(rows, points)
                losses = -(-distance(chosen[:, :1], chosen[:, 1:])).log_softmax(1)[:, 0]
                losses.sum().backward()
                riemannian_step(points, 0.1 if epoch > args.epochs // 10 else 0.01)  # a slow start settles the angles
            if epoch % 10 == 0 or epoch == args.epochs:
                rank = mean_rank(points, pairs, strangers)
                print(f"epoch {epoch}: loss {losses.mean().item():.3f}, mean rank {rank:.2f}")


if __name__ == "__main__":
    main()
