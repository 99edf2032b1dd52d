"""The numbers that the SPIR-V specification gives to the names that we use."""

OPCODES = {
    "Name": 5, "Extension": 10, "ExtInstImport": 11, "ExtInst": 12, "MemoryModel": 14, "EntryPoint": 15,
    "ExecutionMode": 16, "Capability": 17, "TypeVoid": 19, "TypeBool": 20, "TypeInt": 21, "TypeFloat": 22,
    "TypeVector": 23, "TypeArray": 28, "TypeStruct": 30, "TypePointer": 32, "TypeFunction": 33, "ConstantTrue": 41,
    "ConstantFalse": 42, "Constant": 43, "Function": 54, "FunctionEnd": 56, "Variable": 59, "Load": 61, "Store": 62,
    "AccessChain": 65, "Decorate": 71, "MemberDecorate": 72, "CompositeConstruct": 80, "CompositeExtract": 81,
    "ConvertFToU": 109, "ConvertFToS": 110, "ConvertSToF": 111, "ConvertUToF": 112, "UConvert": 113, "SConvert": 114,
    "FConvert": 115, "ConvertUToPtr": 120, "Bitcast": 124, "SNegate": 126, "FNegate": 127, "IAdd": 128, "FAdd": 129,
    "ISub": 130, "FSub": 131, "IMul": 132, "FMul": 133, "UDiv": 134, "FDiv": 136, "UMod": 137, "UMulExtended": 151,
    "LogicalEqual": 164, "LogicalNotEqual": 165, "LogicalOr": 166, "LogicalAnd": 167, "LogicalNot": 168, "Select": 169,
    "IEqual": 170, "INotEqual": 171, "ULessThan": 176, "SLessThan": 177, "ULessThanEqual": 178, "SLessThanEqual": 179,
    "FOrdEqual": 180, "FUnordNotEqual": 183, "FOrdLessThan": 184, "FOrdLessThanEqual": 188, "ShiftRightLogical": 194,
    "ShiftRightArithmetic": 195, "ShiftLeftLogical": 196, "BitwiseOr": 197, "BitwiseXor": 198, "BitwiseAnd": 199,
    "Not": 200, "BitCount": 205, "ControlBarrier": 224, "AtomicCompareExchange": 230, "AtomicIAdd": 234,
    "AtomicSMin": 236, "AtomicUMin": 237, "AtomicSMax": 238, "AtomicUMax": 239, "LoopMerge": 246, "SelectionMerge": 247,
    "Label": 248, "Branch": 249, "BranchConditional": 250, "Return": 253, "GroupNonUniformShuffle": 345,
    "GroupNonUniformShuffleXor": 346, "TypeCooperativeMatrixKHR": 4456, "CooperativeMatrixLoadKHR": 4457,
    "CooperativeMatrixStoreKHR": 4458, "CooperativeMatrixMulAddKHR": 4459, "AtomicFAddEXT": 6035,
    "CompositeInsert": 82,
}  # fmt: skip

EXTENDED = {
    "RoundEven": 2, "Trunc": 3, "FAbs": 4, "SAbs": 5, "Floor": 8, "Ceil": 9, "Exp2": 29,
    "Log2": 30, "Sqrt": 31, "InverseSqrt": 32, "FMin": 37, "UMin": 38, "SMin": 39, "FMax": 40, "UMax": 41, "SMax": 42,
    "Fma": 50, "UnpackHalf2x16": 62, "FindUMsb": 75,
}  # fmt: skip

CAPABILITIES = {
    "Shader": 1, "Float16": 9, "Float64": 10, "Int64": 11, "Int64Atomics": 12, "GroupNonUniform": 61,
    "GroupNonUniformShuffle": 65, "StorageBuffer16BitAccess": 4433, "StorageBuffer8BitAccess": 4448,
    "SignedZeroInfNanPreserve": 4466, "RoundingModeRTE": 4467, "VulkanMemoryModel": 5345,
    "VulkanMemoryModelDeviceScope": 5346, "PhysicalStorageBufferAddresses": 5347, "CooperativeMatrixKHR": 6022,
    "AtomicFloat32AddEXT": 6033, "DenormPreserve": 4464,
    "BFloat16TypeKHR": 5116, "BFloat16CooperativeMatrixKHR": 5118,
}  # fmt: skip

INPUT, WORKGROUP, FUNCTION, PUSH_CONSTANT, PHYSICAL = 1, 4, 7, 9, 5349  # storage classes
BLOCK, BUILT_IN, OFFSET, NO_CONTRACTION = 2, 11, 35, 42  # decorations
GROUP_COUNT, GROUP_ID, LOCAL_INDEX, SUBGROUP_ID, LANE = 24, 26, 29, 40, 41  # built-ins
LOCAL_SIZE, PRESERVE_DENORMALS, PRESERVE_SPECIAL_VALUES, ROUND_TO_EVEN = 17, 4459, 4461, 4462  # execution modes
DEVICE_SCOPE, WORKGROUP_SCOPE, SUBGROUP_SCOPE = 1, 2, 3
LOOP_CONTROLS = {None: 0, False: 0x1, True: 0x2}  # by whether the loop is to stay rolled
ALIGNED, NON_PRIVATE = 0x2, 0x20  # memory operands
ACQUIRE_RELEASE, BUFFER_MEMORY, SHARED_MEMORY, AVAILABLE_VISIBLE = 0x8, 0x40, 0x100, 0x6000  # memory semantics
