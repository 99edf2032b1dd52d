"""Keel's settings. Each is read from its ``KEEL_*`` variable at first use, unless the program has set it."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, Generic, TypeVar

T = TypeVar("T")

# Those that a device can do without.
FEATURES = (
    *("matrices", "bfloat16_matrices", "subgroups", "timestamps", "memory_budget", "float_atomics", "int64_atomics"),
    *("float16", "float64", "half_conversion", "int64", "storage8", "storage16", "matrix_elements"),
)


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


def _features(value: Any) -> tuple[str, ...]:
    return tuple(map(_choice(*FEATURES), _names(value) or ()))


def _folder(value: Any) -> Path:
    import platformdirs  # late, to keep Keel's own import short

    return Path(value).expanduser() if value else platformdirs.user_cache_path("keel", appauthor=False)


class _Setting(Generic[T]):
    """One setting: how to parse it, and its default.

    Its value is kept on the `Settings` object under the same name, where it hides this one. So only the first read
    comes here.
    """

    def __init__(self, parse: Callable[[Any], T], default: object, may_be_empty: bool = False) -> None:
        self._parse, self._default, self._may_be_empty = parse, default, may_be_empty

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, settings: Settings, owner: type | None = None) -> T:
        variable = f"KEEL_{self._name.upper()}"
        text = os.environ.get(variable, "").strip()
        is_set = text or (self._may_be_empty and variable in os.environ)
        return self.assign(settings, text if is_set else self._default, variable)

    def assign(self, settings: Settings, value: object, label: str) -> T:
        try:
            parsed = self._parse(value)
        except ValueError as error:
            raise ValueError(f"{label} is {value!r}. Valid values: {error}.") from None
        setattr(settings, self._name, parsed)
        return parsed


class Settings:
    """The value of each setting, as an attribute. ``docs/api.md`` says what they do."""

    fallback = _Setting(_choice("warn", "allow", "error"), "warn")
    recover = _Setting(_switch, False)
    autotune = _Setting(_switch, True)
    fusion = _Setting(_switch, True)
    checked = _Setting(_switch, False)
    visible_devices = _Setting(_names, None, may_be_empty=True)  # an empty list hides every device, as with CUDA
    driver = _Setting(_choice("auto", "vulkan", "webgpu"), "auto")
    disable = _Setting(_features, None)
    memory_limit = _Setting(_size, None)
    cache_dir = _Setting(_folder, None)

    def set(self, name: str, value: object) -> None:
        vars(Settings)[name].assign(self, value, name)


NAMES = tuple(name for name, value in vars(Settings).items() if isinstance(value, _Setting))
settings = Settings()
