"""Walks a function's blocks, and writes one or a few instructions for each node."""

from __future__ import annotations

from torch_keel.lang import ir
from torch_keel.lang.spirv import numbers as n
from torch_keel.lang.spirv.module import Module, string
from torch_keel.lang.target import Target
from torch_keel.lang.types import Type, f16, f32, i32, u32, u64, unsigned, vector

_KINDS = {"float": 0, "int": 1, "uint": 2, "bool": 3}

# An op's instruction for floats, signed integers, unsigned integers and booleans, by its last operand's kind.
_CORE: dict[str, tuple[str, ...]] = {
    "add": ("FAdd", "IAdd", "IAdd"),
    "sub": ("FSub", "ISub", "ISub"),
    "mul": ("FMul", "IMul", "IMul"),
    "div": ("FDiv",),
    "neg": ("FNegate", "SNegate", "SNegate"),
    "and": ("", "BitwiseAnd", "BitwiseAnd", "LogicalAnd"),
    "or": ("", "BitwiseOr", "BitwiseOr", "LogicalOr"),
    "xor": ("", "BitwiseXor", "BitwiseXor", "LogicalNotEqual"),
    "not": ("", "Not", "Not", "LogicalNot"),
    "lt": ("FOrdLessThan", "SLessThan", "ULessThan"),
    "le": ("FOrdLessThanEqual", "SLessThanEqual", "ULessThanEqual"),
    "eq": ("FOrdEqual", "IEqual", "IEqual", "LogicalEqual"),
    "ne": ("FUnordNotEqual", "INotEqual", "INotEqual", "LogicalNotEqual"),
}
_ANY_KIND = {
    "select": "Select",
    "bitcast": "Bitcast",
    "construct": "CompositeConstruct",
    "shl": "ShiftLeftLogical",
    "count_bits": "BitCount",
    "scale_matrix": "FMul",
    "multiply_matrices": "CooperativeMatrixMulAddKHR",
}
_EXTENDED: dict[str, tuple[str, ...]] = {
    "abs": ("FAbs", "SAbs"),
    "min": ("FMin", "SMin", "UMin"),
    "max": ("FMax", "SMax", "UMax"),
    "highest_bit": ("", "", "FindUMsb"),
    "round": ("RoundEven",),
    "rsqrt": ("InverseSqrt",),
    **{name: (name.title(),) for name in ("fma", "floor", "ceil", "trunc", "sqrt", "exp2", "log2")},
}
_ATOMICS = {
    "add": ("AtomicFAddEXT", "AtomicIAdd", "AtomicIAdd"),
    "min": ("", "AtomicSMin", "AtomicUMin"),
    "max": ("", "AtomicSMax", "AtomicUMax"),
}
_STORAGE = {"shared": n.WORKGROUP, "private": n.FUNCTION}


def to_spirv(function: ir.Function, target: Target) -> bytes:
    return _Emitter(function, target).module.to_bytes()


class _Emitter:
    """Writes one function's module. An op that is in none of the tables above has a method, `on_` and its name."""

    def __init__(self, function: ir.Function, target: Target) -> None:
        self.function, self.target = function, target
        self.module = m = Module()
        self.ids: dict[int, int] = {}
        self.built_ins: dict[int, int] = {}
        self.interface: list[int] = []
        self.loop_ends: list[int] = []
        # Mesa 26 splits a constant 64-bit mask in two, and with 16 software lanes overruns its stack joining them.
        self.hides_masks = target.subgroup_size == 16 and target.mesa_bugs
        # Cooperative matrices need Vulkan's memory model, under which shared memory must be marked as such.
        self.modelled = function.uses_matrices
        self.shared_access = (n.NON_PRIVATE,) if self.modelled else ()

        m.require("Shader")
        if "int64" in target.features:
            m.require("Int64")
        m.require("PhysicalStorageBufferAddresses")
        if self.modelled:
            m.require("VulkanMemoryModel")
            m.require("VulkanMemoryModelDeviceScope")
            m.require("CooperativeMatrixKHR", "SPV_KHR_cooperative_matrix")
        if function.uses_subgroups:
            m.require("GroupNonUniform")
        self.glsl, main = m.new_id(), m.new_id()
        self._declare_memory()
        void = m.declare("TypeVoid")
        m.put("start", "Function", void, main, 0, m.declare("TypeFunction", void))
        m.put("start", "Label", m.new_id())
        self.block(function.body)
        m.put("code", "Return")
        m.put("code", "FunctionEnd")

        m.put("header", "ExtInstImport", self.glsl, *string("GLSL.std.450"))
        m.put("header", "MemoryModel", 5348, 3 if self.modelled else 1)
        m.put("header", "EntryPoint", 5, main, *string("main"), *self.interface)
        m.put("modes", "ExecutionMode", main, n.LOCAL_SIZE, function.group_size, 1, 1)
        for feature, capability, mode in (
            ("special_values", "SignedZeroInfNanPreserve", n.PRESERVE_SPECIAL_VALUES),
            ("round_even", "RoundingModeRTE", n.ROUND_TO_EVEN),
            ("denormals", "DenormPreserve", n.PRESERVE_DENORMALS),
        ):
            for bits in (16, 32, 64):
                if f"{feature}{bits}" in target.features:
                    m.require(capability)
                    m.put("modes", "ExecutionMode", main, mode, bits)
        m.put("modes", "Name", main, *string(function.name))

    def _declare_memory(self) -> None:
        m = self.module
        members = sorted(self.function.pushed.items())
        self.members = {offset: i for i, (offset, _) in enumerate(members)}
        block = m.new_id()
        m.put("globals", "TypeStruct", block, *[m.type(type_) for _, type_ in members])
        m.put("decorations", "Decorate", block, n.BLOCK)
        for offset, i in self.members.items():
            m.put("decorations", "MemberDecorate", block, i, n.OFFSET, offset)
        self.push = m.variable(n.PUSH_CONSTANT, block)
        self.interface.append(self.push)
        for array in self.function.arrays:
            item = m.type(array.type)
            whole = m.declare("TypeArray", item, m.constant(array.length)) if array.length else item
            self.ids[id(array)] = m.variable(_STORAGE[array.space], whole)
            if array.space == "shared":
                self.interface.append(self.ids[id(array)])

    def block(self, block: ir.Block) -> None:
        m, ids = self.module, self.ids
        for node in block.nodes:
            op = node.op
            args = [m.constant(arg.detail, arg.type) if arg.op == "const" else ids[id(arg)] for arg in node.args]
            if self.hides_masks and op in ("and", "or", "xor") and node.type.bits == 64:
                args = [self.hidden(arg, each) if arg.op == "const" else each for arg, each in zip(node.args, args)]
            if op in _CORE:
                result = m.code(_CORE[op][_KINDS[node.args[-1].type.kind]], m.type(node.type), *args)
            elif op in _ANY_KIND:
                result = m.code(_ANY_KIND[op], m.type(node.type), *args)
            elif op in _EXTENDED:
                result = self.extended(_EXTENDED[op][_KINDS[node.args[-1].type.kind]], node.type, *args)
            else:
                result = getattr(self, f"on_{op}")(node, *args)
            if node.detail is True:
                m.put("decorations", "Decorate", result, n.NO_CONTRACTION)
            ids[id(node)] = result

    def hidden(self, constant: ir.Node, value: int) -> int:
        """The constant plus a zero that the compiler cannot see."""
        zero = self.typed("UConvert", unsigned(constant.type), self.built_in(n.GROUP_ID, 2))
        return self.typed("IAdd", constant.type, value, zero)

    def extended(self, name: str, type_: Type, *args: int) -> int:
        return self.module.code("ExtInst", self.module.type(type_), self.glsl, n.EXTENDED[name], *args)

    def typed(self, name: str, type_: Type, *args: int) -> int:
        return self.module.code(name, self.module.type(type_), *args)

    # Arithmetic

    def _as_unsigned(self, name: str, type_: Type, *args: int) -> int:
        if type_.kind == "uint":
            return self.typed(name, type_, *args)
        result = self.typed(name, unsigned(type_), *(self.typed("Bitcast", unsigned(type_), arg) for arg in args))
        return self.typed("Bitcast", type_, result)

    def on_udiv(self, node: ir.Node, a: int, b: int) -> int:
        return self._as_unsigned("UDiv", node.type, a, b)

    def on_umod(self, node: ir.Node, a: int, b: int) -> int:
        return self._as_unsigned("UMod", node.type, a, b)

    def on_shr(self, node: ir.Node, a: int, count: int) -> int:
        name = "ShiftRightArithmetic" if node.type.kind == "int" else "ShiftRightLogical"
        return self.typed(name, node.type, a, count)

    def on_convert(self, node: ir.Node, x: int) -> int:
        source, to = node.args[0].type, node.type
        if source.is_float:
            return self.typed({"float": "FConvert", "int": "ConvertFToS", "uint": "ConvertFToU"}[to.kind], to, x)
        if to.is_float:
            return self.typed("ConvertSToF" if source.kind == "int" else "ConvertUToF", to, x)
        if source.bits == to.bits:
            return self.typed("Bitcast", to, x)
        if source.kind == "int" and to.bits > source.bits and self.target.mesa_bugs:
            # Mesa 22's software driver compares a widened integer with a constant as if it had no sign.
            half = self.module.constant(32)
            raised = self.typed("ShiftLeftLogical", to, self.typed("UConvert", unsigned(to), x), half)
            return self.typed("ShiftRightArithmetic", to, raised, half)
        if source.kind == "int":
            return self.typed("SConvert", to, x)
        resized = self.typed("UConvert", unsigned(to), x)
        return resized if to.kind == "uint" else self.typed("Bitcast", to, resized)

    def on_multiply_high(self, node: ir.Node, a: int, b: int) -> int:
        m = self.module
        if self.target.translated and "int64" in self.target.features:
            # The instruction below would become a call of a function that Metal is told not to optimise.
            product = self.typed("IMul", u64, self.typed("UConvert", u64, a), self.typed("UConvert", u64, b))
            return self.typed("UConvert", u32, self.typed("ShiftRightLogical", u64, product, m.constant(32)))
        pair = m.code("UMulExtended", m.declare("TypeStruct", m.type(u32), m.type(u32)), a, b)
        return self.typed("CompositeExtract", u32, pair, 1)

    def on_extract(self, node: ir.Node, joined: int) -> int:
        return self.typed("CompositeExtract", node.type, joined, node.detail)

    def on_unpack_half(self, node: ir.Node, word: int) -> int:
        return self.on_extract(node, self.extended("UnpackHalf2x16", vector(f32, 2), word))

    def on_pack_halves(self, node: ir.Node, low: int, high: int) -> int:
        halves = (self.typed("FConvert", f16, x) for x in (low, high))
        return self.typed("Bitcast", u32, self.typed("CompositeConstruct", vector(f16, 2), *halves))

    # Inputs

    def built_in(self, which: int, component: int | None = None) -> int:
        m, type_ = self.module, u32 if component is None else vector(u32, 3)
        if which not in self.built_ins:
            self.built_ins[which] = m.variable(n.INPUT, m.type(type_))
            m.put("decorations", "Decorate", self.built_ins[which], n.BUILT_IN, which)
            self.interface.append(self.built_ins[which])
        whole = self.typed("Load", type_, self.built_ins[which])
        return whole if component is None else self.typed("CompositeExtract", u32, whole, component)

    def on_group_id(self, node: ir.Node) -> int:
        row = self.typed("IMul", u32, self.built_in(n.GROUP_ID, 1), self.built_in(n.GROUP_COUNT, 0))
        return self.typed("IAdd", u32, row, self.built_in(n.GROUP_ID, 0))

    def on_local_id(self, node: ir.Node) -> int:
        if not self.function.uses_subgroups:
            return self.built_in(n.LOCAL_INDEX)
        # Vulkan does not say which invocations share a subgroup, so number them by subgroup.
        first = self.typed("IMul", u32, self.built_in(n.SUBGROUP_ID), self.module.constant(self.target.subgroup_size))
        number = self.typed("IAdd", u32, first, self.built_in(n.LANE))
        size = self.function.group_size
        # The mask changes nothing, but tells the compiler the range.
        return self.typed("BitwiseAnd", u32, number, self.module.constant((1 << (size - 1).bit_length()) - 1))

    def on_pushed(self, node: ir.Node) -> int:
        m = self.module
        pointer = m.pointer(n.PUSH_CONSTANT, m.type(node.type))
        member = m.code("AccessChain", pointer, self.push, m.constant(self.members[node.detail], i32))
        return self.typed("Load", node.type, member)

    # Memory

    def physical(self, address: int, type_: Type, size: int) -> tuple[int, int]:
        """A pointer for an access of `size` bytes, and the type that it points to."""
        m = self.module
        if size < 4:
            m.require(f"StorageBuffer{8 * size}BitAccess")
        held = m.declare("TypeInt", 8 * size, 0) if size < 4 else m.type(type_)
        return self.pointer_to(held, address), held

    def pointer_to(self, type_id: int, address: int) -> int:
        name = "ConvertUToPtr" if "int64" in self.target.features else "Bitcast"  # of a pair of words
        return self.module.code(name, self.module.pointer(n.PHYSICAL, type_id), address)

    def atomic_pointer(self, address: int, type_: Type) -> int:
        m, held = self.module, self.module.type(type_)
        if not self.target.translated:
            return self.pointer_to(held, address)
        # SPIRV-Cross takes the address of an atomic's operand. A member of a structure has one; a cast does not.
        holder = self.pointer_to(m.block_of(held), address)
        return m.code("AccessChain", m.pointer(n.PHYSICAL, held), holder, m.constant(0, i32))

    def kept_in_place(self, value: int, type_: Type) -> int:
        """SPIRV-Cross writes a load from an address where its value is used, even past a store or a barrier.

        An assignment to a variable stays where it is.
        """
        variable = self.module.variable(n.FUNCTION, self.module.type(type_))
        self.module.put("code", "Store", variable, value)
        return self.typed("Load", type_, variable)

    def on_load_at(self, node: ir.Node, address: int) -> int:
        size = node.detail
        pointer, held = self.physical(address, node.type, size)
        value = self.module.code("Load", held, pointer, n.ALIGNED, size)
        value = self.typed("UConvert", u32, value) if size < 4 else value
        return self.kept_in_place(value, node.type) if self.target.translated else value

    def on_store_at(self, node: ir.Node, address: int, value: int) -> None:
        size = node.detail
        pointer, held = self.physical(address, node.args[1].type, size)
        value = self.module.code("UConvert", held, value) if size < 4 else value
        self.module.put("code", "Store", pointer, value, n.ALIGNED, size)

    def _atomic(self, name: str, type_: Type, pointer: int, scope: int, *operands: int) -> int:
        m = self.module
        if type_.is_float:
            m.require("AtomicFloat32AddEXT", "SPV_EXT_shader_atomic_float_add")
        elif type_.bits == 64:
            m.require("Int64Atomics")
        return self.typed(name, type_, pointer, m.constant(scope), m.constant(0), *operands)

    def on_atomic_at(self, node: ir.Node, address: int, value: int) -> int:
        name = _ATOMICS[node.detail][_KINDS[node.type.kind]]
        return self._atomic(name, node.type, self.atomic_pointer(address, node.type), n.DEVICE_SCOPE, value)

    def on_exchange_at(self, node: ir.Node, address: int, old: int, new: int) -> int:
        pointer, relaxed = self.atomic_pointer(address, u32), self.module.constant(0)
        return self._atomic("AtomicCompareExchange", u32, pointer, n.DEVICE_SCOPE, relaxed, new, old)

    def item(self, array: ir.Array, type_: Type, indices: tuple[int, ...]) -> int:
        m, whole = self.module, self.ids[id(array)]
        if not indices:
            return whole
        return m.code("AccessChain", m.pointer(_STORAGE[array.space], m.type(type_)), whole, *indices)

    def access(self, array: ir.Array) -> tuple[int, ...]:
        return self.shared_access if array.space == "shared" else ()

    def on_read(self, node: ir.Node, *indices: int) -> int:
        return self.typed("Load", node.type, self.item(node.detail, node.type, indices), *self.access(node.detail))

    def on_write(self, node: ir.Node, value: int, *indices: int) -> None:
        pointer = self.item(node.detail, node.args[0].type, indices)
        self.module.put("code", "Store", pointer, value, *self.access(node.detail))

    def on_shared_atomic(self, node: ir.Node, value: int, *indices: int) -> int:
        array, op = node.detail
        name = _ATOMICS[op][_KINDS[node.type.kind]]
        return self._atomic(name, node.type, self.item(array, node.type, indices), n.WORKGROUP_SCOPE, value)

    # Invocations together

    def on_barrier(self, node: ir.Node) -> None:
        m = self.module
        scope = m.constant(n.SUBGROUP_SCOPE if node.detail == "subgroup" else n.WORKGROUP_SCOPE)
        semantics = n.ACQUIRE_RELEASE | n.SHARED_MEMORY | (n.BUFFER_MEMORY * (node.detail == "buffers"))
        m.put("code", "ControlBarrier", scope, scope, m.constant(semantics | (n.AVAILABLE_VISIBLE * self.modelled)))

    def on_shuffle(self, node: ir.Node, x: int, lane: int, name: str = "GroupNonUniformShuffle") -> int:
        self.module.require("GroupNonUniformShuffle")
        return self.typed(name, node.type, self.module.constant(n.SUBGROUP_SCOPE), x, lane)

    def on_shuffle_xor(self, node: ir.Node, x: int, mask: int) -> int:
        return self.on_shuffle(node, x, mask, "GroupNonUniformShuffleXor")

    def on_load_matrix(self, node: ir.Node, start: int, stride: int) -> int:
        array, by_column = node.detail
        pointer, layout = self.item(array, array.type, (start,)), self.module.constant(int(by_column))
        return self.typed("CooperativeMatrixLoadKHR", node.type, pointer, layout, stride, *self.shared_access)

    def on_matrix_of(self, node: ir.Node, *elements: int) -> int:
        part = node.type.part
        assert part
        first, *rest = (x if part is f32 else self.typed("FConvert", part, x) for x in elements)
        matrix = self.typed("CompositeConstruct", node.type, first)
        for i, x in enumerate(rest, 1):
            matrix = self.typed("CompositeInsert", node.type, x, matrix, i)
        return matrix

    def on_store_matrix(self, node: ir.Node, matrix: int, start: int, stride: int) -> None:
        array, by_column = node.detail
        pointer, layout = self.item(array, array.type, (start,)), self.module.constant(int(by_column))
        self.module.put("code", "CooperativeMatrixStoreKHR", pointer, matrix, layout, stride, *self.shared_access)

    # Control flow

    def on_if(self, node: ir.Node, condition: int) -> None:
        m = self.module
        end, labels = m.new_id(), [m.new_id() for _ in node.detail]
        m.put("code", "SelectionMerge", end, 0)
        m.put("code", "BranchConditional", condition, *(*labels, end)[:2])
        for label, block in zip(labels, node.detail, strict=True):
            m.put("code", "Label", label)
            self.block(block)
            breaks = block.nodes and block.nodes[-1].op == "break"
            m.put("code", "Branch", self.loop_ends[-1] if breaks else end)
        m.put("code", "Label", end)

    def on_break(self, node: ir.Node) -> None:
        """The `if` around it writes the branch."""

    def on_loop(self, node: ir.Node) -> None:
        m, (block, rolled) = self.module, node.detail
        header, body, again, end = (m.new_id() for _ in range(4))
        m.put("code", "Branch", header)
        m.put("code", "Label", header)
        m.put("code", "LoopMerge", end, again, n.LOOP_CONTROLS[rolled])
        m.put("code", "Branch", body)
        m.put("code", "Label", body)
        self.loop_ends.append(end)
        self.block(block)
        self.loop_ends.pop()
        m.put("code", "Branch", again)
        m.put("code", "Label", again)
        m.put("code", "Branch", header)
        m.put("code", "Label", end)
