"""``torch.Generator("keel")`` raises, since only C++ can add a kind of generator.

Keel's random ops draw their keys from a CPU generator, so one of those that reports a Keel device will do.
"""

from typing import Any

import torch

from torch_keel.frontend import NAME, names
from torch_keel.frontend.api.selection import index_of
from torch_keel.frontend.constructors import replace_constructor


class Generator(torch._C.Generator):
    """A CPU generator that says it is on a Keel device."""

    _index: int

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return torch.device(NAME, self._index)

    def clone_state(self) -> torch.Generator:
        return _construct(self.device).set_state(self.get_state())

    def __reduce__(self) -> tuple[Any, ...]:
        return _construct, (self.device,), self.get_state()

    def __setstate__(self, state: Any) -> None:
        self.set_state(state)


def _construct(device: Any = "cpu") -> torch.Generator:
    if not names.means_keel(device):
        return torch._C.Generator(device or "cpu")
    generator = Generator()
    generator._index = index_of(torch.device(device))
    return generator


def install() -> None:
    replace_constructor(torch, "Generator", _construct)
