"""Changes what a C type's constructor returns. Such a type cannot be patched, so a subclass takes over its name."""

from collections.abc import Callable
from typing import Any

from torch_keel.frontend import wrapping


def replace_constructor(owner: object, name: str, construct: Callable[..., object]) -> None:
    """Makes ``owner.name(...)`` call `construct`. In ``isinstance``, ``==`` and as a base class, it acts as before."""
    original = getattr(owner, name)

    class Meta(type(original)):  # type: ignore[misc]
        """The subclass's own type, which decides what calling or comparing it does. Users' subclasses are ordinary."""

        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return construct(*args, **kwargs) if cls is made else super().__call__(*args, **kwargs)

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, original) if cls is made else super().__instancecheck__(instance)

        def __subclasscheck__(cls, subclass: type) -> bool:
            return issubclass(subclass, original) if cls is made else super().__subclasscheck__(subclass)

        def __eq__(cls, other: object) -> bool:
            return cls is other or (cls is made and other is original)

        def __hash__(cls) -> int:
            return hash(original) if cls.__base__ is original else id(cls)

    made = Meta(original.__name__, (original,), {"__module__": "torch", "__doc__": original.__doc__})
    wrapping.script_as(original, made)
    setattr(owner, name, made)
