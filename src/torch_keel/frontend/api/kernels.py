"""``torch.keel.kernel`` and ``torch.keel.elementwise``. What they need is imported at their first use."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, overload

from torch_keel.frontend import dispatcher
from torch_keel.frontend.import_hook import when_imported

if TYPE_CHECKING:
    from torch_keel.custom.kernel import Kernel
    from torch_keel.custom.pointwise import Elementwise

Function = Callable[..., object]
Sizes = int | Sequence[int] | None
Options = Mapping[str, Sequence[object]] | None


@functools.cache
def _loaded() -> tuple[type[Kernel], type[Elementwise]]:
    from torch_keel.custom import kernel, library, pointwise

    dispatcher.implement(library.KERNELS, "PrivateUse1", namespace="keel")
    for kind in (kernel.Kernel, pointwise.Elementwise):
        dispatcher.untraced(kind.__call__)
    when_imported("torch._dynamo", lambda x: x.allow_in_graph([kernel.launch_in_graph, pointwise.call_in_graph]))
    return kernel.Kernel, pointwise.Elementwise


@overload
def kernel(
    function: Function, /, *, group_size: Sizes = ..., tune: Options = ..., check_bounds: bool = ...
) -> Kernel: ...
@overload
def kernel(
    *, group_size: Sizes = ..., tune: Options = ..., check_bounds: bool = ...
) -> Callable[[Function], Kernel]: ...
def kernel(
    function: Function | None = None, /, *, group_size: Sizes = None, tune: Options = None, check_bounds: bool = True
) -> Kernel | Callable[[Function], Kernel]:
    """Makes a function in ``torch_keel.language`` a kernel. Launch it as ``function(*arguments, grid=shape)``.

    It runs once for each coordinate of the grid; or with a ``group_size``, a workgroup of that many invocations does.
    Keel chooses among several group sizes, and among the values that ``tune`` lists for keyword-only parameters.
    """
    if function is None:
        return functools.partial(kernel, group_size=group_size, tune=tune, check_bounds=check_bounds)
    return _loaded()[0](function, group_size, tune or {}, check_bounds)


@overload
def elementwise(function: Function, /, *, backward: Function | None = ...) -> Elementwise: ...
@overload
def elementwise(*, backward: Function | None = ...) -> Callable[[Function], Elementwise]: ...
def elementwise(
    function: Function | None = None, /, *, backward: Function | None = None
) -> Elementwise | Callable[[Function], Elementwise]:
    """Makes a function of numbers, in ``torch_keel.language``, an op on tensors that broadcasts and promotes.

    ``backward(gradient, *arguments)`` is such a function too. It gives the arguments' gradients.
    """
    if function is None:
        return functools.partial(elementwise, backward=backward)
    return _loaded()[1](function, backward)
