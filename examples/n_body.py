"""A cloud of stars that pull on each other, with no N-by-N tensor in memory.

A workgroup takes 128 stars. It copies the others into shared memory a tile at a time, so each is read once a group.
"""

import argparse

import torch

from torch_keel import language as kl

TILE = 128  # every device has workgroups of this size
SOFTENING = 0.05
MOST_SOURCES = 16384  # in one launch: an invocation cannot loop for ever, so more stars take several


@torch.keel.kernel(group_size=TILE)
def pull(field, stars, sources):
    """Adds to each star's acceleration and potential. A star is a row of x, y, z and mass."""
    (group,), lane = kl.position(), kl.local_id()
    me, tile = group * TILE + lane, kl.shared((TILE, 4))
    here = [stars.get((me, axis)) for axis in range(3)]
    totals = [kl.var(0.0) for _ in range(4)]
    for start in kl.range(0, sources.shape[0], TILE):
        for column in range(4):
            tile[lane, column] = sources.get((start + lane, column))  # past the end, a star has no mass
        kl.barrier()
        for other in kl.range(TILE):
            apart = [tile[other, axis] - here[axis] for axis in range(3)]
            nearness = kl.rsqrt(sum(each**2 for each in apart) + SOFTENING**2)
            for axis in range(3):
                totals[axis].value += tile[other, 3] * nearness**3 * apart[axis]
            totals[3].value -= tile[other, 3] * nearness
        kl.barrier()
    with kl.when(me < stars.shape[0]):
        for column in range(4):
            field[me, column] += totals[column].value


def gravity(stars):
    """Each star's acceleration, and the potential energy of them all."""
    field, masses = torch.zeros_like(stars), stars[:, 3]
    for sources in stars.split(MOST_SOURCES):
        pull(field, stars, sources, grid=(len(stars) + TILE - 1) // TILE)
    return field[:, :3], (masses * (field[:, 3] + masses / SOFTENING)).sum() / 2  # less each star's pull on itself


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--stars", type=int, default=2000)
    parser.add_argument("--steps", type=int, default=100)
    options, dt = parser.parse_args(), 0.01
    stars = torch.randn(options.stars, 4, device="keel")
    stars[:, 3] = 1 / options.stars
    velocity, energies = 0.3 * torch.randn(options.stars, 3, device="keel"), []
    acceleration, _ = gravity(stars)
    for _ in range(options.steps):  # leapfrog
        velocity += dt / 2 * acceleration
        stars[:, :3] += dt * velocity
        acceleration, potential = gravity(stars)
        velocity += dt / 2 * acceleration
        energies.append(potential + (stars[:, 3:] * velocity**2).sum() / 2)
    print(f"The energy changed by {abs(energies[-1] / energies[0] - 1).item():.4%} in {options.steps} steps.")
