"""The ``KEEL_*`` settings, from Python."""

from typing import Any

from torch_keel.settings import NAMES, settings


def get_settings() -> dict[str, Any]:
    """The value that each setting has now."""
    return {name: getattr(settings, name) for name in NAMES}


class configure:
    """Changes settings for the whole process: from now on or, in a ``with`` statement, until its block ends."""

    def __init__(self, **values: Any) -> None:
        if unknown := sorted(values.keys() - set(NAMES)):
            raise TypeError(f"configure: there is no setting {unknown[0]!r}. The settings are {', '.join(NAMES)}.")
        self._before: dict[str, Any] = {}
        try:
            for name, value in values.items():
                before = getattr(settings, name)
                settings.set(name, value)
                self._before[name] = before
        except Exception:
            self.__exit__()
            raise

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        for name, value in self._before.items():
            settings.set(name, value)
