"""Puts programs that use only the CPU through each of PyTorch's tools, and prints what comes out.

With the argument "twice", it then turns the emulation on and prints the same again.
"""

import importlib.util
import io
import json
import re
import sys
import warnings

import torch
from torch import nn

X = torch.arange(16.0).view(4, 4) / 16


class Placement(nn.Module):
    def forward(self, x):
        half = x.size(0) // 2
        y = x.to("cpu").to(x.device, torch.float64).to(device=x.device, dtype=x.dtype).type(torch.float32)
        if x.is_cuda or x.device.type == "cuda":
            y = y.cuda()
        return y * half + torch.ones(x.size(0), 4) + torch.zeros_like(x)


class Autocast(nn.Module):
    def forward(self, x):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            y = x @ x
        if torch.is_autocast_enabled():
            y = y + 1
        return y.to(torch.get_autocast_dtype("cpu")).float()


class Random(nn.Module):
    def forward(self, x):
        generator = torch.Generator(device="cpu")
        generator.manual_seed(1)
        return x + torch.rand(4, generator=generator)


class Keywords(nn.Module):
    def forward(self, x):
        torch.set_autocast_enabled(device_type="cpu", enabled=False)
        on_gpu = torch.cuda.is_available() and torch.distributed.is_nccl_available() and x.is_cuda
        return x + on_gpu + torch.is_autocast_enabled(device_type="cpu")


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 4), 1, enable_nested_tensor=False)


def scripted(model, how=lambda model: torch.jit.script(model)):
    model = how(model)
    return model(X).tolist(), [node.kind() for node in model.inlined_graph.nodes()]


def compiled(model):
    graphs = []
    torch.compiler.reset()
    return torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)(X), len(graphs)


def exported(model, strict=False):
    program = torch.export.export(model, (X,), strict=strict)
    return program.module()(X), [str(node.target) for node in program.graph.nodes]


def onnx_model(model, dynamo=False):
    import onnx

    file = io.BytesIO()
    if dynamo:
        file.write(torch.onnx.export(model, (X,), verbose=False, optimize=False).model_proto.SerializeToString())
    else:
        torch.onnx.export(model, (X,), file, dynamo=False)
    return [(node.op_type, str(node.attribute)) for node in onnx.load_from_string(file.getvalue()).graph.node]


def cases():
    yield "eager", lambda model: model(X), [Keywords]
    yield "compile", compiled, [Placement, Autocast, Random, Keywords]
    yield "export", exported, [Placement, Autocast]
    yield "strict export", lambda model: exported(model, strict=True), [Placement, encoder]
    if has_torchscript := hasattr(torch.jit, "script"):  # PyTorch 2.16 has none
        yield "script", scripted, [Placement, Autocast, Random, encoder]
        yield "trace", lambda model: scripted(model, lambda model: torch.jit.trace(model, X)), [Placement, encoder]
    if importlib.util.find_spec("onnxscript"):
        yield "onnx by export", lambda model: onnx_model(model, dynamo=True), [Placement]
        if has_torchscript:
            yield "onnx by tracing", onnx_model, [Placement, encoder]


def report():
    outcomes = {}
    for name, tool, models in cases():
        for model in models:
            torch.manual_seed(0)
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                result = re.sub("0x[0-9a-f]+", "", repr(tool(model().eval())))
            outcomes[f"{name} {model.__name__}"] = result, [str(each.message)[:80] for each in caught]
    print(json.dumps(outcomes))


report()
if sys.argv[1:] == ["twice"]:
    import torch_keel  # noqa: F401

    torch.keel.emulate_cuda()
    report()
