"""Finds out which of a generator's next keys a graph's random ops took, so that each replay can give them new ones."""

from __future__ import annotations

import torch

from torch_keel.bridge import generators


class Draws:
    """Watches one generator during a capture, and leaves it as it was.

    Ops draw real keys, which are known again by their values. So a key that is drawn twice, as it is when activation
    checkpointing restores the state, is the same in both places at every replay.
    """

    def __init__(self, generator: torch.Generator) -> None:
        self.generator, self._before = generator, generator.get_state()
        generator.seed()  # a state that the captured code sets cannot then be taken for one that it came to
        self._start = generator.get_state()
        self.drawn: list[int] = []

    def draw(self) -> int:
        self.drawn += generators.draw_keys(1, self.generator)
        return self.drawn[-1]

    def close(self) -> list[int]:
        """Restores the generator. Gives the keys that one replay takes from it, as they were in the capture."""
        keys = generators.draw_keys(len(set(self.drawn)), self.generator.set_state(self._start))
        self.generator.set_state(self._before)
        return keys
