"""Arguments for an op, made from its schema alone.

A filling is a dict of arguments in which a `Blank` stands for each tensor. Most first guesses are refused, so the
search changes a refused filling a little at a time, and takes a new error message as a sign of another check passed.
"""

import math
import re
from dataclasses import dataclass, replace

import torch

_TRIES = 2500
_FLOATS = (torch.float32,) * 4 + (torch.float64, torch.float16, torch.complex64)
_DTYPES = (*_FLOATS, torch.int64, torch.int64, torch.int32, torch.uint8, torch.int8, torch.bool)
_SIZES = (1, 1, 2, 2, 2, 3, 4, 4, 8, 16)
_INTS = (0, 0, 1, 1, 1, 2, 2, 2, 3, 4, -1, 8)
_WORDS = {
    "norm": "ortho",
    "reduce": "sum mean prod amax max add",
    "rounding_mode": "floor trunc",
    "driver": "gels gelsd",
    "interpolation": "linear nearest",
    "UPLO": "L U",
    "approximate": "none tanh",
    "ord": "fro nuc",
    "p": "fro",
    "padding": "same valid",
    "side": "left right",
    "padding_side": "left right",
    "mode": "reduced constant reflect",
    "pad_mode": "constant",
    "activation": "none relu",
    "equation": "ij,jk i,i",
    "indexing": "ij xy",
}
_USUAL_DTYPES = {
    r"ind(ex|ices)|offset|lengths|sizes|repeats|sorter|bag_size": torch.int64,
    r"pivots|^info|zero_point": torch.int32,
    r"mask|condition": torch.bool,
}


@dataclass(frozen=True, repr=False)
class Blank:
    """Describes a tensor, so that the same one can be made on either device."""

    dtype: torch.dtype
    shape: tuple
    pattern: int = 0  # picks the values
    strides: tuple | None = None
    offset: int = 0
    memory: str | None = None  # blanks that name the same memory are views of one storage
    on_cpu: bool = False
    requires_grad: bool = False

    def __repr__(self):
        odd = [f" {name}={value}" for name, value in list(vars(self).items())[2:] if value]
        return f"<{str(self.dtype).removeprefix('torch.')}{list(self.shape)}{''.join(odd)}>"

    def values(self, count):
        i = torch.arange(count)
        if self.dtype.is_floating_point or self.dtype.is_complex:
            # Between 0 and 1, where most functions are defined, with few ties, and seldom a singular matrix.
            real = ((i + 7 * self.pattern + 5) ** 3 % 251 + 1) / 256
            return (torch.complex(real, real.flip(0)) if self.dtype.is_complex else real).to(self.dtype)
        return [i % 2, i * 0 + 1, i * 0, i, count - i][self.pattern % 5].to(self.dtype)


def blanks_in(value):
    values = value.values() if isinstance(value, dict) else value if isinstance(value, list) else [value]
    return [
        x
        for each in values
        for x in ([each] if isinstance(each, Blank) else blanks_in(each) if isinstance(each, list) else [])
    ]


def map_blanks(function, value):
    if isinstance(value, dict):
        return {name: map_blanks(function, each) for name, each in value.items()}
    if isinstance(value, list):
        return [map_blanks(function, each) for each in value]
    return function(value) if isinstance(value, Blank) else value


def kind_of(argument):
    """Its type's name, such as "List[int]", whether or not it is optional."""
    return re.sub(r"^Optional\[(.*)\]$", r"\1", str(argument.real_type))


def can_fill(op):
    """Objects of C++ classes cannot be made from a schema."""
    return not any("__torch__" in kind_of(argument) for argument in op._schema.arguments)


class _Guesser:
    """Draws arguments that are likely to fit each other, since they share a dtype, a rank and a size."""

    def __init__(self, random, plain):
        self.random, choice = random, random.choice
        self.dtype = torch.float32 if plain else choice(_DTYPES)
        self.shape = (choice((2, 2, 2, 3, 4)),) * choice((1, 2, 2, 2, 3, 4, 4, 5))
        self.length, self.number = choice((1, 2, 2, 3)), choice((1, 2))

    def argument(self, argument):
        is_optional = str(argument.real_type).startswith("Optional")
        if argument.has_default_value() and self.random.random() < 0.7 and kind_of(argument) != "Device":
            return ...
        if is_optional and kind_of(argument) != "Device" and self.random.random() < 0.4:
            return None
        return self._value(kind_of(argument), argument)

    def _value(self, kind, argument):
        choice, name = self.random.choice, argument.name
        if kind.startswith("List"):
            inner = kind[5:-1].replace("Optional[Tensor]", "Tensor")
            length = argument.N or self.length
            if inner == "int":
                usual = 0 if "padding" in name else 1 if name in ("stride", "dilation") else self.number
                return choice([[usual] * length] * 2 + [list(self.shape), list(range(length))])
            return [self._value(inner, argument) for _ in range(length)]
        if kind == "Tensor":
            dtype = next((dtype for words, dtype in _USUAL_DTYPES.items() if re.search(words, name)), self.dtype)
            return Blank(dtype, (0,) if argument.is_out else self.shape, self.random.randrange(5))
        return choice(
            {
                "int": (0, 1) if "dim" in name else (1, 1, 2) if "groups" in name else _INTS,
                "bool": (False, True),
                "float": (0.5, 0.5, 0.25, 1.0, 2.0, 0.0),
                "number": (2, 1, 0.5, 3),
                "str": _WORDS.get(name, "word").split(),
                "ScalarType": (self.dtype,) * 12 + _DTYPES + (torch.quint8,),
                "Layout": (torch.strided,) * 4 + (torch.sparse_coo, torch.sparse_csr),
                "MemoryFormat": (torch.contiguous_format, torch.preserve_format, torch.channels_last),
                "Device": (torch.device("cpu"),),  # it stands for the device under trial
                "Storage": (Blank(torch.uint8, (64,), 3),),
            }.get(kind, (None,))
        )

    def changed(self, value, argument):
        choice = self.random.choice
        if value is None or value is ... or self.random.random() < 0.15:
            return self.argument(argument)
        if isinstance(value, list) and value:
            at = self.random.randrange(len(value))
            other = self.changed(value[at], argument) if isinstance(value[at], Blank) else self._like(value[at])
            if isinstance(other, list) or other is ... or other is None:
                other = value[at]
            one = [*value[:at], other, *value[at + 1 :]]
            return choice([one, one, [other] * len(value), value[1:], [*value, value[-1]]])
        if not isinstance(value, Blank):
            return self._value(kind_of(argument), argument)
        shape, at = value.shape, self.random.randrange(len(value.shape) or 1)
        resized = (*shape[:at], choice(_SIZES), *shape[at + 1 :])
        square = (*shape[:2], *[choice(_SIZES[:7])] * len(shape[2:]))
        shape = choice([resized, resized, square, shape[1:], shape[:1], (), (choice(_SIZES[:7]), *shape)])
        changes = [{"shape": shape}] * 4 + [{"dtype": choice(_DTYPES)}] * 2 + [{"pattern": self.random.randrange(5)}]
        changes = changes[4:] if argument.is_out or math.prod(shape) > 512 else changes
        return replace(value, **choice(changes))

    def _like(self, number):
        if type(number) not in (bool, int, float):
            return number
        return not number if isinstance(number, bool) else type(number)(self.random.choice(_INTS))


def search(op, random, refusal_of, wanted):
    """Up to `wanted` fillings that the CPU takes, and one for each way in which it refuses, the last found first.

    `refusal_of(filling)` gives the CPU's error message, or None.
    """
    arguments = op._schema.arguments
    taken, refused, seen = {}, {}, set()
    for attempt in range(_TRIES):
        guesser = _Guesser(random, plain=not taken and attempt % 4 < 3)
        if attempt < 20 or not refused or not arguments or random.random() < 0.15:
            filling = {argument.name: guesser.argument(argument) for argument in arguments}
        else:
            message = random.choice(list(refused)[-random.choice((1, 3, 100)) :])
            filling = dict(refused[message])
            named = [each for each in arguments if each.name.replace("self", "input").lower() in message.lower()]
            for _ in range(random.choice((1, 1, 2))):
                argument = random.choice(random.choice((named or arguments, arguments)))
                filling[argument.name] = guesser.changed(filling[argument.name], argument)
        if (key := repr(filling)) in seen:
            continue
        seen.add(key)
        if (message := refusal_of(filling)) is None:
            blanks = blanks_in(filling)
            taken.setdefault(tuple((x.dtype, len(x.shape)) for x in blanks[:2]) or key, filling)
        else:
            refused[re.sub(r"\[[-\d, ]*\]|(?<!dimension )(?<!#)\b\d+", "", message)[:120]] = filling
        if (
            len(taken) >= wanted
            or (taken and attempt > _TRIES / 4)
            or "'CPU' backend" in (message or "")
            and attempt > 40
        ):
            break
    return list(taken.values()), list(refused.values())[::-1]
