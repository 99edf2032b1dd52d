"""Walks a function's blocks, and writes a statement for each node.

The first line is a comment that holds, as JSON, the function's `Layout` and how it uses each binding. The driver adds
what depends on the launch: the bindings, and a function for each kind of access, such as `load16_2` or `store4_any`.
"""

from __future__ import annotations

import json
import math
import struct

from torch_keel.lang import ir
from torch_keel.lang.target import Target
from torch_keel.lang.types import Type, boolean, f32, f64, i32, u32, vector
from torch_keel.lang.wgsl.analysis import nodes_of, prune, unproven_branches

_OWN_WORDS = 2  # pushed before the arguments: a zero, and the place in the notes of the arguments that do not fit

_EXPRESSIONS = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "div": "{} / {}",
    "and": "{} & {}",
    "or": "{} | {}",
    "xor": "{} ^ {}",
    "not": "~{}",
    "neg": "-{}",
    "lt": "{} < {}",
    "le": "{} <= {}",
    "eq": "{} == {}",
    "ne": "!({} == {})",  # `!=` is false for a NaN on some back ends
    "shl": "{} << u32({})",
    "shr": "{} >> u32({})",
    "udiv": "{type}(u32({}) / u32({}))",
    "umod": "{type}(u32({}) % u32({}))",
    "select": "select({2}, {1}, {0})",
    "convert": "{type}({})",
    "fma": "fma({}, {}, {})",
    "rsqrt": "inverseSqrt({})",
    "count_bits": "i32(countOneBits({}))",
    "highest_bit": "i32(firstLeadingBit({}))",
    "group_id": "group.y * groups.x + group.x",
    "local_id": "me",
    **{name: name + "({})" for name in ("abs", "floor", "ceil", "trunc", "round", "sqrt", "exp2", "log2")},
    **{name: name + "({}, {})" for name in ("min", "max", "multiply_high")},
}
_BY_TYPE = {("not", boolean): "!{}", ("xor", boolean): "{} != {}", ("neg", u32): "0u - {}"}
_HELPERS = {
    "multiply_high": """fn multiply_high(a: u32, b: u32) -> u32 {
  let middle = (a >> 16u) * (b & 65535u) + (((a & 65535u) * (b & 65535u)) >> 16u);
  let other = (a & 65535u) * (b >> 16u) + (middle & 65535u);
  return (a >> 16u) * (b >> 16u) + (middle >> 16u) + (other >> 16u);
}""",
    "is_number": "fn is_number(x: f32) -> bool { return (bitcast<u32>(x) & 0x7fffffffu) <= 0x7f800000u; }",
    # No compiler can see through this, so none can fold, fuse or reorder across it.
    "hidden": "fn hidden(x: f32) -> f32 { return bitcast<f32>(bitcast<u32>(x) ^ pushed.zero); }",
    # These three are not standard WGSL, but wgpu's own.
    "to_double": "fn to_double(x: vec2<u32>) -> f64 { return bitcast<f64>(u64(x.x) | (u64(x.y) << 32u)); }",
    "from_double": "fn from_double(x: f64) -> vec2u { let y = bitcast<u64>(x); return vec2(u32(y), u32(y >> 32u)); }",
    "hidden_double": "fn hidden_double(x: f64) -> f64 { return bitcast<f64>(bitcast<u64>(x) ^ u64(pushed.zero)); }",
    "agreed": """var<workgroup> vote: u32;
fn agreed(me: u32, condition: bool) -> bool {
  if me == 0u { vote = u32(condition); }
  return workgroupUniformLoad(&vote) != 0u;
}""",
}
_INPUTS = (
    "@builtin(workgroup_id) group: vec3<u32>, @builtin(num_workgroups) groups: vec3<u32>, "
    "@builtin(local_invocation_index) me: u32"
)


def to_wgsl(function: ir.Function, target: Target) -> bytes:
    prune(function.body)
    return _Emitter(function, target).text().encode()


def _name(type_: Type) -> str:
    if type_.part:
        return f"vec{type_.shape[0]}<{_name(type_.part)}>"
    return "bool" if type_ is boolean else type_.name


def _words_of(pushed: ir.Node) -> range:
    return range(pushed.detail, pushed.detail + pushed.type.bits // 8, 4)


class _Emitter:
    """An op that is not in the tables above has a method, `on_` and its name, that gives its value's expression."""

    def __init__(self, function: ir.Function, target: Target) -> None:
        self.function, self.target = function, target
        self.names: dict[int, str] = {}
        self.shared: list[str] = []
        self.start: list[str] = []  # constants and variables
        self.lines: list[str] = []
        self.helpers: set[str] = set()
        self.accesses: dict[str, set[str]] = {}  # by binding
        self.unproven = unproven_branches(function.body)
        nodes = list(nodes_of(function.body))
        self.words = sorted({offset for node in nodes if node.op == "pushed" for offset in _words_of(node)})
        self.pushed = self.words[: target.push_bytes // 4 - _OWN_WORDS]
        self.atomic = {node.detail[0] for node in nodes if node.op == "shared_atomic"}
        # Metal writes a vector's component by rewriting the vector, and Direct3D cannot index one that it writes.
        partly_written = {node.detail for node in nodes if node.op == "write" and len(node.args) == 3}
        self.flat = self.atomic | (partly_written if target.translated else set())
        self.block(function.body)

    def text(self) -> str:
        function = self.function
        assert function.layout, "WGSL needs the bound lowering"
        manifest = function.layout._asdict() | {
            "words": self.words,
            "pushed": len(self.pushed),
            "accesses": {binding: sorted(kinds) for binding, kinds in sorted(self.accesses.items())},
            "has_partial_stores": not self.target.translated,
        }
        fields = "".join(f", at{offset}: u32" for offset in self.pushed)
        lines = [
            f"// {json.dumps(manifest)}",
            f"// {function.name}",
            f"struct Pushed {{ zero: u32, rest: u32{fields} }}",
            "var<immediate> pushed: Pushed;",
            *self.shared,
            *(_HELPERS[name] for name in sorted(self.helpers)),
            f"@compute @workgroup_size({function.group_size}) fn main({_INPUTS}) {{",
            *self.start,
            *self.lines,
            "}\n",
        ]
        return "\n".join(lines)

    def block(self, block: ir.Block) -> None:
        for node in block.nodes:
            args = [self.names.get(id(arg)) or self.constant(arg) for arg in node.args]
            text = (
                self.expression(node, args) if node.op in _EXPRESSIONS else getattr(self, f"on_{node.op}")(node, *args)
            )
            if text is not None:
                self.lines.append(f"let {self.new_name(node)} = {text};")

    def new_name(self, thing: object) -> str:
        name = self.names[id(thing)] = f"v{len(self.names)}"
        return name

    def call(self, helper: str, *args: str) -> str:
        self.helpers.add(helper)
        return f"{helper}({', '.join(args)})"

    def bits_as(self, type_: Type, source: Type, text: str) -> str:
        if type_ is source:
            return text
        if f64 in (type_, source):
            return self.call("to_double" if type_ is f64 else "from_double", text)
        return f"bitcast<{_name(type_)}>({text})"

    def hidden(self, type_: Type, text: str) -> str:
        return self.call("hidden_double" if type_ is f64 else "hidden", text)

    # Arithmetic

    def constant(self, node: ir.Node) -> str:
        """WGSL refuses a constant expression that overflows or is not finite. What a `let` names is not one."""
        number, name = node.detail, self.new_name(node)
        if node.type.is_float:
            words = memoryview(struct.pack("f" if node.type is f32 else "d", number)).cast("I")
            bits = vector(u32, len(words))
            self.start.append(f"let {name}_bits = {_name(bits)}({', '.join(f'{word:#x}u' for word in words)});")
            text = self.bits_as(node.type, bits, f"{name}_bits")
            # Compilers take `x * 0` for zero and `x + 0` for x, and assume that nothing is infinite.
            text = text if number and math.isfinite(number) else self.hidden(node.type, text)
        else:
            text = str(number).lower() if node.type is boolean else f"{node.type.name}({number})"
        self.start.append(f"let {name} = {text};")
        return name

    def expression(self, node: ir.Node, args: list[str]) -> str:
        op, is_exact = node.op, node.detail is True
        of_floats = bool(args) and node.args[-1].type.is_float
        if op in _HELPERS:
            self.helpers.add(op)
        if is_exact:
            args = [text if arg.detail is True else self.hidden(arg.type, text) for arg, text in zip(node.args, args)]
        elif of_floats and len(args) == 2 and args[0] == args[1] and op != "mul":  # `x - x` may be NaN
            args[0] = self.hidden(node.args[0].type, args[0])
        if of_floats and node.type is boolean and self.target.translated:  # their compilers assume that there is no NaN
            numbers = " & ".join(self.call("is_number", text) for text in args)
            test = f"({_EXPRESSIONS['eq' if op == 'ne' else op].format(*args)}) & {numbers}"
            return f"!({test})" if op == "ne" else test
        text = _BY_TYPE.get((op, node.type), _EXPRESSIONS[op]).format(*args, type=_name(node.type))
        return self.hidden(node.type, text) if is_exact else text

    def on_bitcast(self, node: ir.Node, x: str) -> str:
        return self.bits_as(node.type, node.args[0].type, x)

    def on_construct(self, node: ir.Node, *parts: str) -> str:
        return f"{_name(node.type)}({', '.join(parts)})"

    def on_extract(self, node: ir.Node, joined: str) -> str:
        return f"{joined}.{'xyzw'[node.detail]}"

    def on_unpack_half(self, node: ir.Node, word: str) -> str:
        return self.on_extract(node, f"unpack2x16float({word})")

    # Arguments and buffers

    def on_pushed(self, node: ir.Node) -> str:
        places = {offset: self.words.index(offset) - len(self.pushed) for offset in _words_of(node)}
        words = [f"pushed.at{offset}" if at < 0 else f"notes[pushed.rest + {at}u]" for offset, at in places.items()]
        bits = vector(u32, len(words))
        return self.bits_as(node.type, bits, f"{_name(bits)}({', '.join(words)})")

    def access(self, kind: str, node: ir.Node, *args: str) -> str:
        high = node.args[0].args[1]
        binding = str(high.detail) if high.op == "const" else "any"
        self.accesses.setdefault(binding, set()).add(kind)
        return f"{kind}_{binding}({', '.join(args)})"

    def on_load_at(self, node: ir.Node, address: str) -> str:
        return self.bits_as(node.type, vector(u32, node.detail // 4), self.access(f"load{node.detail}", node, address))

    def on_store_at(self, node: ir.Node, address: str, value: str) -> None:
        words = self.bits_as(vector(u32, node.detail // 4), node.args[1].type, value)
        self.lines.append(f"{self.access(f'store{node.detail}', node, address, words)};")

    def on_atomic_at(self, node: ir.Node, address: str, value: str) -> str:
        kind = f"signed_{node.detail}" if node.type is i32 and node.detail != "add" else node.detail
        return self.bits_as(node.type, u32, self.access(kind, node, address, self.bits_as(u32, node.type, value)))

    def on_exchange_at(self, node: ir.Node, address: str, old: str, new: str) -> str:
        return self.access("exchange", node, address, old, new)

    # Arrays and variables

    def declared(self, array: ir.Array) -> str:
        if id(array) in self.names:
            return self.names[id(array)]
        name, item, length = self.new_name(array), _name(array.type), array.length
        if array in self.flat and array.type.part:
            item, length = _name(array.type.part), length * array.type.shape[0]
        item = f"atomic<{item}>" if array in self.atomic else item
        whole = f"array<{item}, {length}>" if length else item
        if array.space == "shared":
            self.shared.append(f"var<workgroup> {name}: {whole};")
        else:
            self.start.append(f"var {name}: {whole};")
        return name

    def places(self, array: ir.Array, indices: tuple[str, ...]) -> list[str]:
        """Those that hold an item, or one component of it. There are several if a vector is kept as its components."""
        name = self.declared(array)
        if array not in self.flat or not array.type.part:
            return [name + "".join(f"[{index}]" for index in indices)]
        (width,), (item, *component) = array.type.shape, indices
        return [f"{name}[{item} * {width}u + {each}]" for each in component or (f"{i}u" for i in range(width))]

    def on_read(self, node: ir.Node, *indices: str) -> str:
        form = "atomicLoad(&{})" if node.detail in self.atomic else "{}"
        parts = [form.format(place) for place in self.places(node.detail, indices)]
        return parts[0] if len(parts) == 1 else self.on_construct(node, *parts)

    def on_write(self, node: ir.Node, value: str, *indices: str) -> None:
        form = "atomicStore(&{}, {});" if node.detail in self.atomic else "{} = {};"
        places = self.places(node.detail, indices)
        parts = [value] if len(places) == 1 else [f"{value}.{each}" for each in "xyzw"]
        self.lines += [form.format(*pair) for pair in zip(places, parts)]

    def on_shared_atomic(self, node: ir.Node, value: str, *indices: str) -> str:
        array, op = node.detail
        return f"atomic{op.title()}(&{self.places(array, indices)[0]}, {value})"

    # Control flow

    def on_barrier(self, node: ir.Node) -> None:
        self.lines.append("storageBarrier(); " * (node.detail == "buffers") + "workgroupBarrier();")

    def on_if(self, node: ir.Node, condition: str) -> None:
        condition = self.call("agreed", "me", condition) if id(node) in self.unproven else condition
        for opening, block in zip((f"if {condition} {{", "} else {"), node.detail):
            self.lines.append(opening)
            self.block(block)
        self.lines.append("}")

    def on_break(self, node: ir.Node) -> None:
        self.lines.append("break;")

    def on_loop(self, node: ir.Node) -> None:
        self.lines.append("loop {")
        self.block(node.detail[0])
        self.lines.append("}")
