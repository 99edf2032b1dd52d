"""Turns a planner, a function of views, into an op: a call looks its plan up, and builds it the first time."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from torch_keel import lang as k
from torch_keel.bridge import capturing, keys, overlap, registry, tensors
from torch_keel.bridge.building import Request
from torch_keel.bridge.cache import Cache
from torch_keel.bridge.finisher import Key
from torch_keel.bridge.reader import Lookup, kinds_of, write_reader
from torch_keel.runtime import devices

Planner = TypeVar("Planner", bound=Callable[..., Any])
_MOST_READERS, _MOST_TRIES = 12, 240  # for one op. Trying fails for a long list, and takes far longer than a scan


def planned(
    *names: str, late: Collection[str] = (), state: Callable[[], Any] | None = None, in_step: bool = False
) -> Callable[[Planner], Planner]:
    """Registers `planner(plan, *args, **kwargs)` as ATen ops; see `operation`. The planner stays callable."""

    def decorate(planner: Planner) -> Planner:
        for name in names:
            registry.register(name, operation(planner, name, late, state, in_step))
        return planner

    return decorate


def operation(
    planner: Callable[..., Any],
    name: str,
    late: Collection[str | int] = (),
    state: Callable[[], Any] | None = None,
    in_step: bool = False,
) -> Callable[..., Any]:
    """A function of tensors, from a planner that takes a view for each tensor and returns views for its results.

    A plan is kept for each combination of layouts and other arguments, and of what `state` gives, which is no tuple.
    Arguments named in `late` (by the planner's own names, or by position) are the exception: numbers there, and 0-dim
    CPU tensors, arrive as `Late`, so one plan serves every value. Once sizes are seen to change, the planner is also
    run on `lang.symbols`. PyTorch omits trailing arguments that have their default.
    An op whose name ends in an underscore writes its first argument; see `overlap.untangled` for `in_step`.
    If the planner raises UnsupportedError, an ATen op of that name falls back to the CPU.
    """
    return _Operation(planner, name, late, state, in_step).call


class _Operation:
    """Reads one op's calls. `call` goes to a chain of generated readers, one for each set of arguments' types."""

    def __init__(
        self,
        planner: Callable[..., Any],
        name: str,
        late: Collection[str | int],
        state: Callable[[], Any] | None,
        in_step: bool,
    ) -> None:
        code = getattr(planner, "__code__", None)
        parameters = code.co_varnames[1 : code.co_argcount] if code else ()
        self._late = {*late, *(i for i, parameter in enumerate(parameters) if parameter in late)}
        self._planner, self._name, self._label, self._in_step = planner, name, name.partition(".")[0], in_step
        self._in_place = self._label.endswith("_")
        self._context: list[Callable[[], object]] = [capturing.under_way.__len__, torch.get_default_dtype]
        self._context += [state] if state else []
        self._cache = Cache(self._read)
        self._readers_left = _MOST_TRIES
        self._unreadable: set[object] = set()
        self.call = partial(self._unmatched)

    @registry.untraced
    def _unmatched(self, *args: Any, **kwargs: Any) -> Any:
        if self._readers_left > 0 and (kinds := kinds_of(args, kwargs)) not in self._unreadable:
            known = self._cache.entries, self._cache.from_template
            lookup = Lookup(self._late, self._context, self._in_place, *known, self._read)
            reader = write_reader(args, kwargs, lookup, self.call.func)
            self._readers_left -= _MOST_TRIES // _MOST_READERS if reader else 1
            if reader:  # the dispatcher keeps the object that it was given, so that is made to call another function
                self.call.__setstate__((reader, (), None, None))  # type: ignore[attr-defined]
            else:
                self._unreadable.add(kinds)
        return self._read(args, kwargs)

    def scan(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Key, keys.Scan, int]:
        """The key, what changes from run to run, and the device's index."""
        scan = keys.Scan()
        scan.key += [each() for each in self._context]
        for place, arg in enumerate(args):
            scan.add(arg, place in self._late)
        for word, arg in kwargs.items():
            scan.key.append(word)
            scan.add(arg, word in self._late)
        if scan.storages:
            return tuple(scan.key), scan, scan.storages[0].index
        return (*scan.key, index := tensors.index_of(kwargs.get("device"))), scan, index

    def _read(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        key, scan, index = self.scan(args, kwargs)
        storages = scan.storages
        if self._in_place and storages and storages.count(storages[0]) > 1 and isinstance(args[0], Tensor):
            if apart := overlap.untangled(args, self._in_step):
                return self._read(apart, kwargs)
        entry = self._cache.entries.get(key) or self._cache.from_template(key, keys.family_of(key))
        if entry is None:
            request = Request(self._planner, self._label, self._late, devices.get(index), args, kwargs)
            try:
                entry = self._cache.plan(key, request)
            except k.UnsupportedError as error:
                if (op := registry.find(self._name)) is None:
                    raise
                return registry.fallback(op, args, kwargs, str(error))
        return entry[0](args, kwargs, tuple(storages), scan.offsets, scan.numbers, entry[1])
