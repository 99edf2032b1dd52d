"""Changes what a C type's constructor returns. Such a type cannot be patched, so a new class takes over its name."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch_keel.frontend import wrapping

_CAN_BE_SUBCLASSED = 1 << 10  # Py_TPFLAGS_BASETYPE


def replace_constructor(owner: ModuleType, name: str, construct: Callable[..., object]) -> type:
    """Makes ``owner.name(...)`` call `construct`. In ``isinstance``, ``==`` and as a base class, it acts as before."""
    original = getattr(owner, name)

    class Meta(type(original)):  # type: ignore[misc]
        """The new class's own type, which decides what calling or comparing it does. Its subclasses are ordinary."""

        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return construct(*args, **kwargs) if cls is made else super().__call__(*args, **kwargs)

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, original) if cls is made else super().__instancecheck__(instance)

        def __subclasscheck__(cls, subclass: type) -> bool:
            return issubclass(subclass, original) if cls is made else super().__subclasscheck__(subclass)

        def __eq__(cls, other: object) -> bool:
            return cls is other or (cls is made and other is original)

        def __hash__(cls) -> int:
            return hash(vars(cls).get("_original", id(cls)))

        def __getattr__(cls, name: str) -> Any:
            return getattr(original, name)

    bases = (original,) if original.__flags__ & _CAN_BE_SUBCLASSED else ()
    made = Meta(name, bases, {"__module__": owner.__name__, "__doc__": original.__doc__, "_original": original})
    wrapping.script_as(original, made)
    setattr(owner, name, made)
    return made
