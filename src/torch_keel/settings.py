"""Every KEEL_* variable is read here, at first use."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any


def _choice(*valid: str) -> Callable[[Any], str]:
    def parse(value: Any) -> str:
        if str(value).lower() not in valid:
            raise ValueError(", ".join(valid))
        return str(value).lower()

    return parse


def _switch(value: Any) -> bool:
    return value if isinstance(value, bool) else _choice("0", "1")(value) == "1"


def _size(value: Any) -> int | None:
    if value is None:
        return None
    found = re.fullmatch(r"(\d+(?:\.\d*)?) ?(?:([kmgt])i?)?b?", str(value).lower())
    size = int(float(found[1]) * 1024 ** " kmgt".index(found[2] or " ")) if found else 0
    if size < 2**20:
        raise ValueError("a size of 1M or more, such as 512M, 4G or a number of bytes")
    return size


def _names(value: Any) -> tuple[str, ...] | None:
    if value is None:
        return None
    items = value if isinstance(value, list | tuple) else str(value).split(",")
    return tuple(str(item).strip() for item in items if str(item).strip())


def _folder(value: Any) -> Path:
    import platformdirs  # late, to keep Keel's own import short

    return Path(value).expanduser() if value else platformdirs.user_cache_path("keel", appauthor=False)


_SETTINGS: dict[str, tuple[Callable[[Any], Any], Any]] = {
    "fallback": (_choice("warn", "allow", "error"), "warn"),
    "recover": (_switch, False),
    "autotune": (_switch, True),
    "fusion": (_switch, True),
    "checked": (_switch, False),
    "visible_devices": (_names, None),
    "memory_limit": (_size, None),
    "cache_dir": (_folder, None),
}


class Settings:
    fallback: str
    recover: bool
    autotune: bool
    fusion: bool
    checked: bool
    visible_devices: tuple[str, ...] | None
    memory_limit: int | None
    cache_dir: Path

    def __getattr__(self, name: str) -> Any:
        if name not in _SETTINGS:
            raise AttributeError(name)
        variable = f"KEEL_{name.upper()}"
        text = os.environ.get(variable)
        # An empty list of devices hides them all, as with CUDA; any other empty variable counts as unset.
        unset = text is None or (not text.strip() and name != "visible_devices")
        self._assign(name, _SETTINGS[name][1] if text is None or unset else text.strip(), variable)
        return self.__dict__[name]

    def set(self, name: str, value: Any) -> None:
        self._assign(name, value, name)

    def _assign(self, name: str, value: Any, label: str) -> None:
        try:
            self.__dict__[name] = _SETTINGS[name][0](value)
        except ValueError as error:
            raise ValueError(f"{label} is {value!r}. Valid values: {error}.") from None


settings = Settings()
