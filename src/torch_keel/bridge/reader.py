"""Writes the first of the two functions on a hot op's path: it reads a call's arguments, and finds its entry.

It does what `keys.Scan` does, for arguments of some given types, with no loop.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from torch_keel.bridge import registry, tensors
from torch_keel.bridge.finisher import Entry, Key
from torch_keel.bridge.keys import LISTS, bits_of, family_of, holds_flags, holds_sizes, number_key, tensor_key
from torch_keel.plans.codegen import Source
from torch_keel.runtime.storage import leases

_CONSTANTS = (type(None), str, torch.dtype, torch.layout, torch.memory_format, torch.device)
_MOST_ITEMS = 8  # of a list


class Lookup(NamedTuple):
    """How one op's calls become keys, and keys entries. `general` takes any `args` and `kwargs`, and runs the op."""

    late: Collection[int | str]
    context: Sequence[Callable[[], object]]
    in_place: bool
    entries: Mapping[Key, Entry]
    find: Callable[[Key, Key], Entry | None]  # takes the key and its family
    general: Callable[[Sequence[Any], dict[str, Any]], Any]


class _NoReaderError(Exception):
    """An argument is of a kind that only a scan can read."""


def kinds_of(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[object, ...]:
    """Roughly what decides whether a reader can be written."""
    given = (*args, *kwargs.values())
    return tuple([(len(x) > _MOST_ITEMS, *map(type, x[:1])) if type(x) in LISTS else type(x) for x in given])


def write_reader(
    args: Sequence[Any], kwargs: dict[str, Any], lookup: Lookup, other: Callable[..., Any]
) -> Callable[..., Any] | None:
    """The op for calls whose arguments have the types that these have. It passes any other call to `other`."""
    try:
        return registry.untraced(_Writer(args, kwargs, lookup, other).source.function("read", "*args, **kwargs"))
    except _NoReaderError:
        return None


class _Writer:
    """Holds the expressions for the parts of a `Scan`."""

    def __init__(
        self, examples: Sequence[Any], named: dict[str, Any], lookup: Lookup, other: Callable[..., Any]
    ) -> None:
        self.source = source = Source(spells_out=True)
        args, kwargs = source.name("args"), source.name("kwargs")
        self._key, self._pointers, self._storages, self._numbers = [], [], [], []  # type: ignore[var-annotated]
        self._sizes: list[int] = []  # the places in the key that hold tuples of them
        self._key += [source.constant(each)() for each in lookup.context]
        self._other = source.constant(other)
        self._leave_if("len(args) != {} or " + ("tuple(kwargs) != {}" if named else "kwargs"), len(examples), (*named,))
        given = [*enumerate(source.unpack(args, len(examples))), *((word, source.let(kwargs[word])) for word in named)]
        for (place, arg), example in zip(given, (*examples, *named.values())):
            self._key += [place] * isinstance(place, str)
            self._read(arg, example, place in lookup.late)
        if not self._storages:
            self._key.append(source.constant(tensors.index_of)(kwargs.get("device")))
        entry, get, find = source.variable(), source.constant(lookup.entries.get), source.constant(lookup.find)
        with source.block("try"):
            for storage, pointer in zip(self._storages, self._pointers):
                source.add("{} = {}", storage, source.constant(leases.by_number)[leases.number_of(pointer)])
            key = source.let(tuple(self._key))
            like = [() if place in self._sizes else None for place in range(len(self._key))]
            family = family_of([key[place] for place in range(len(like))], like, source.name("len"))
            source.add("{} = {} or {}", entry, get(key), find(key, family))
        source.add("except KeyError: {} = None", entry)  # a tensor is empty, or is not Keel's
        first, *others = self._storages or [None]
        unusual = [f"{source.text(entry)} is None"]
        unusual += [f"{source.text(first)} is {source.text(each)}" for each in others if lookup.in_place]
        source.add(f"if {' or '.join(unusual)}: return {{}}", source.constant(lookup.general)(args, kwargs))
        finish, sizes = source.unpack(entry, 2)
        found = map(tuple, (self._storages, map(leases.offset_of, self._pointers), self._numbers))
        source.add("return {}", finish(args, kwargs, *found, sizes))

    def _leave_if(self, test: str, *values: object) -> None:
        with self.source.block(f"if {test}", *values):
            self.source.add("return {}(*args, **kwargs)", self._other)

    def _read(self, arg: Any, example: Any, late: bool) -> None:
        source, kind = self.source, type(example)
        if kind in tensors.PLAIN:
            self._leave_if("type({}) not in {}", arg, tensors.PLAIN)
            self._pointers.append(source.let(arg.data_ptr()))
            self._storages.append(source.variable())
            self._sizes += (len(self._key), len(self._key) + 1)
            self._key += tensor_key(arg, self._pointers[-1], self._storages[-1])
        elif kind in LISTS:
            self._read_list(arg, example, late)
        else:
            self._leave_if("type({}) is not {}", arg, kind)
            if kind is int or kind is bool or (kind is float and late):
                self._key += number_key(arg, kind, late)
                self._numbers += [arg] * late
                self._sizes += [len(self._key) - 1] * (type(self._key[-1]) is tuple)
            elif kind is float:
                self._key += (float, source.constant(bits_of)(arg))
            elif kind in _CONSTANTS:
                self._key.append(arg)
            else:
                raise _NoReaderError

    def _read_list(self, arg: Any, example: Sequence[Any], late: bool) -> None:
        source, are_sizes = self.source, holds_sizes(example, late)
        if are_sizes or holds_flags(example, late):
            test = "type({0}) is not {1} or not {0} or type({0}[0]) is not {2}"
            self._leave_if(test, arg, type(example), type(example[0]))
            self._key += (list, source.constant(tuple)(arg)) if are_sizes else (source.constant(bytes)(arg),)
            self._sizes += [len(self._key) - 1] * are_sizes
        elif len(example) <= _MOST_ITEMS:
            self._leave_if("type({0}) is not {1} or len({0}) != {2}", arg, type(example), len(example))
            self._key.append(len(example))
            for item, each in zip(source.unpack(arg, len(example)), example):
                self._read(item, each, late)
        else:
            raise _NoReaderError
