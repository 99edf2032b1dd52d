"""A kernel's IR as text, for its author to read."""

from __future__ import annotations

from collections.abc import Iterator

from torch_keel.lang import ir
from torch_keel.lang.kernel import record
from torch_keel.plans.plan import Plan


def of(plan: Plan) -> str:
    lines = []
    for step in plan.steps:
        kernel, signature, options, size = step.variant
        function = record(kernel, signature, dict(options), size, plan.target, step.lowering).function
        lines += [f"kernel {function.name}: {step.groups} workgroups of {size}", *_Listing(function).lines()]
    return "\n".join(lines)


class _Listing:
    """Names values and arrays in the order in which they appear."""

    def __init__(self, function: ir.Function) -> None:
        self._function, self._names = function, dict[int, str]()
        for number, array in enumerate(function.arrays):
            self._names[id(array)] = f"{'var' if array.space == 'private' else array.space}{number}"

    def lines(self) -> Iterator[str]:
        for array in self._function.arrays:
            if array.length:
                yield f"  {self._names[id(array)]}: {array.type}[{array.length}]"
        yield from self._block(self._function.body, "  ")

    def _name(self, x: object) -> str:
        if isinstance(x, ir.Node) and x.op == "const":
            return repr(x.detail)
        return self._names.setdefault(id(x), f"%{len(self._names) - len(self._function.arrays)}")

    def _block(self, block: ir.Block, indent: str) -> Iterator[str]:
        for node in block.nodes:
            words = [self._name(each) for each in node.args]
            if node.op in ("if", "loop"):
                for head, inner in zip((" ".join([node.op, *words]), "else"), node.detail):
                    if isinstance(inner, ir.Block):
                        yield f"{indent}{head}:"
                        yield from self._block(inner, indent + "  ")
                continue
            detail = node.detail[0] if node.op == "shared_atomic" else node.detail
            if isinstance(detail, ir.Array):
                words.insert(0, self._name(detail))
            elif isinstance(detail, ir.Access | ir.Binding):
                words.append(f"{detail.size} bytes" if isinstance(detail, ir.Access) else str(detail.element))
            elif node.op == "extract" or isinstance(detail, str):
                words.append(str(detail))
            gives = node.type is not None or node.op in ("record", "buffer")
            result = f"{self._name(node)}{f': {node.type}' if node.type else ''} = " if gives else ""
            yield f"{indent}{result}{node.op} {', '.join(words)}".rstrip()
