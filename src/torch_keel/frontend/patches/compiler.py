"""Plain ``torch.compile`` hands every graph to Inductor, which has no code generator for Keel. A graph that uses a Keel
tensor goes to Keel's back end instead, which is also registered as ``backend="keel"``.

Dynamo is also told to leave Keel's own code alone, as it does PyTorch's, and to see generators as eager mode does.
"""

import os
import pkgutil
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

import torch

from torch_keel import frontend
from torch_keel.bridge import registry
from torch_keel.frontend import NAME, api, loading
from torch_keel.frontend.api.selection import DeviceProperties
from torch_keel.frontend.import_hook import when_imported
from torch_keel.frontend.patches.generator import Generator
from torch_keel.frontend.wrapping import around, replace

# The calls of torch.keel that a compiled function may branch on.
QUESTIONS = "is_available device_count current_device get_device_name get_device_properties is_bf16_supported".split()

_FRONTEND = os.path.join(frontend.__path__[0], "")
# Dynamo breaks the graph at a call into these. The rest of the front end, which wraps PyTorch's functions, it inlines.
_NOT_TRACED = (
    "frontend.api",
    "frontend.guard",
    "ops",
    "bridge",
    "kernels",
    "runtime",
    "plans",
    "drivers",
    "lang",
    "settings",
    "warn",
)


def _backend(module: Any, examples: Any, **options: Any) -> Any:
    loading.load_ops()
    from torch_keel.compile.backend import keel
    from torch_keel.frontend.patches import traced_interpolate

    traced_interpolate.install()
    return keel(module, examples, **options)


def _uses_keel(module: Any, examples: Any) -> bool:
    graphs = [each.graph for each in module.modules() if isinstance(each, torch.fx.GraphModule)]
    made = [node.meta.get("example_value", node.meta.get("val")) for graph in graphs for node in graph.nodes]
    values = torch.utils._pytree.tree_leaves([examples, made])
    return any(isinstance(x, torch.Tensor) and x.device.type == NAME for x in values)


def _by_device(original: Callable[..., Any], wrapper: Any, module: Any, examples: Any, **options: Any) -> Any:
    return (
        _backend(module, examples) if _uses_keel(module, examples) else original(wrapper, module, examples, **options)
    )


def _autocast(enabled: bool = True, dtype: torch.dtype = torch.float16, cache_enabled: bool = True) -> torch.autocast:
    return torch.autocast(NAME, dtype, enabled, cache_enabled)


def _variable(original: Callable[..., Any], builder: Any, value: Any) -> Any:
    """Dynamo knows generators and autocast by their exact types, and Keel's are subclasses."""
    if type(value) is Generator:
        return builder.wrap_user_defined(value)  # or ops would be handed a fake generator
    if value is api.amp.autocast:
        source = torch._dynamo.source.AttrSource(builder.source, "_while_tracing")
        return type(builder)(builder.tx, source)(_autocast)
    return original(builder, value)


def _build_event(args: tuple[Any, ...], kwargs: dict[str, Any], kind: type | None = None) -> torch.Event:
    """Dynamo makes a graph's events from the C type, which cannot time or wait for Keel (see `stream_and_event`)."""
    starts_with_a_flag = args and isinstance(args[0], bool)  # torch.Event would take that for a device
    kind = kind or (api.Event if starts_with_a_flag else torch.Event)  # PyTorch 2.16 names the class
    return kind(*args, **kwargs)


def _is_skipped(original: Callable[..., bool], code: Any, is_inlined_call: bool = False, **options: Any) -> bool:
    """Outside a graph, Dynamo would compile each of Keel's wrappers as if it were one of the program's functions."""
    is_ours = getattr(getattr(code, "__code__", code), "co_filename", "").startswith(_FRONTEND)
    return (is_ours and not is_inlined_call) or original(code, is_inlined_call, **options)


def answer_while_tracing(dynamo: ModuleType, paths: Iterable[str]) -> None:
    """Has Dynamo call these functions as it traces, and take their results as constants of the graph."""
    functions = {path: pkgutil.resolve_name(path) for path in paths}
    dynamo.variables.torch.constant_fold_functions.update(dict.fromkeys(functions.values()))
    rules = dynamo.trace_rules
    rules.torch_name_rule_map.append(dict.fromkeys(functions, dynamo.variables.TorchInGraphFunctionVariable))
    # It keeps tables of PyTorch's functions, some of which Keel may have replaced since.
    rules.clear_lru_cache()
    dynamo.variables.TorchInGraphFunctionVariable._get_handlers.cache_clear()


def _register(dynamo: ModuleType) -> None:
    around(dynamo.variables.builder.VariableBuilder, "_wrap")(_variable)
    if hasattr(dynamo.utils, "build_event"):
        replace(dynamo.utils, "build_event", _build_event)
    dynamo.variables.UserDefinedClassVariable._in_graph_classes().add(api.Event)
    api.amp.autocast._while_tracing = staticmethod(_autocast)  # type: ignore[attr-defined]  # for Dynamo's guards
    dynamo.register_backend(_backend, name=NAME)
    around(dynamo.trace_rules, "check")(_is_skipped)
    for name in _NOT_TRACED:
        dynamo.trace_rules.add(f"torch_keel.{name}")
    for name in api.__all__:  # nor may it compile the parts of Python's library that these call
        registry.untraced(getattr(api, name))
    dynamo.utils.common_constant_types.add(DeviceProperties)
    answer_while_tracing(dynamo, [f"torch.{NAME}.{name}" for name in QUESTIONS])
    dynamo.variables.torch.constant_fold_functions_need_guards[torch.get_device_module(NAME).current_device] = None


def install() -> None:
    around(torch._TorchCompileInductorWrapper, "__call__")(_by_device)
    when_imported("torch._dynamo", _register)
