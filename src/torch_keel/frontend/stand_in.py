"""Changes what a C type's constructor returns, though such a type cannot be patched."""

from collections.abc import Callable
from typing import Any


def stand_in(original: type, construct: Callable[..., Any]) -> Any:
    """A class that calls `construct`, and otherwise passes for `original`: in ``isinstance`` and as a base class."""

    class Meta(type(original)):  # type: ignore[misc]
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return construct(*args, **kwargs) if cls is made else super().__call__(*args, **kwargs)

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, original) if cls is made else super().__instancecheck__(instance)

        def __subclasscheck__(cls, subclass: type) -> bool:
            return issubclass(subclass, original) if cls is made else super().__subclasscheck__(subclass)

    made = Meta(original.__name__, (original,), {"__module__": "torch", "__doc__": original.__doc__})
    return made
