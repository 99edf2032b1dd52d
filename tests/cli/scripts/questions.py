"""Each way to ask "is this CUDA?" gets one answer, compiled or not. Libraries' own CUDA kernels run if they can."""

import copy
import warnings

import pytest
import torch

x = torch.arange(4.0, device="cuda")
KIND = x.device.type


def questions(x):
    kind = x.device.type
    answers = [
        x.is_cuda,
        kind == "cuda" and "cuda" == kind and kind == "keel" and kind != "cpu" and KIND == "cuda",
        kind in ["cuda"] and kind in {"cuda", "mps"} and "cuda" in {kind} and {"cuda": True}[kind],
        kind.startswith("cuda"),
        torch.cuda.is_available() and torch.cuda.device_count() > torch.cuda.current_device(),
        torch.cuda.get_device_capability(x.device) >= (8, 0) and torch.cuda.is_bf16_supported(),
        torch.cuda.get_device_properties(x.device).major == 8 and not torch.cuda.is_current_stream_capturing(),
    ]
    with torch.autocast(kind):
        answers.append(torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype(kind) == torch.float16)
    with torch.keel.amp.autocast():
        answers.append(torch.is_autocast_enabled())
    return x + 1, answers


def waits(x):
    event = torch.cuda.Event(True)
    with torch.cuda.device(x.device), torch.cuda.stream(torch.cuda.Stream()):
        y = x.type(torch.cuda.HalfTensor) + 1
    event.record()
    event.synchronize()
    torch.cuda.synchronize()
    return y


with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always", UserWarning)
    assert questions(x)[1] == torch.compile(questions, backend="eager", fullgraph=True)(x)[1] == [True] * 9
    assert torch.compile(waits)(x).tolist() == [1, 2, 3, 4]
assert [str(each.message) for each in caught if each.category is UserWarning] == []
assert copy.deepcopy({"device": KIND})["device"] == "cuda" and "cuda" in KIND
assert torch.get_device_module(KIND) is torch.keel

ASK = "x.is_cuda, x.device.type == 'cuda', kind in {'cuda'}, torch.cuda.is_available()"
for module, answer in {
    "optimum.quanto.tensor": False,
    "bitsandbytes": False,
    "torch.nn": False,
    "torchy": True,
}.items():
    assert eval(ASK, {"__name__": module, "x": x, "kind": KIND, "torch": torch}) == (answer,) * 4, module


@torch.library.custom_op("mine::double", mutates_args=(), device_types="cuda")
def double(x: torch.Tensor) -> torch.Tensor:
    return x * 2


double.register_autograd(lambda context, gradient: double(gradient))
double.register_fake(torch.empty_like)
leaf = x.clone().requires_grad_()
double(leaf).sum().backward()
assert double(x).tolist() == torch.compile(double)(x).tolist() == [0, 2, 4, 6] and leaf.grad.tolist() == [2] * 4
double.register_autocast("cuda", torch.bfloat16)
with torch.autocast("cuda"):
    assert double(x).dtype == torch.bfloat16


def plain(x):
    x.add_(1)


def native(x):
    x.add_(100)
    x.data_ptr()


library = torch.library.Library("mine", "FRAGMENT")
for kernel in (plain, native):
    for overload in ("both", "only"):
        library.define(f"{kernel.__name__}.{overload}(Tensor(a!) x) -> ()")
        library.impl(f"{kernel.__name__}.{overload}", kernel, "CUDA")
    library.impl(f"{kernel.__name__}.both", plain, "CPU")

y = x.clone()
torch.ops.mine.plain.both(y)
torch.ops.mine.plain.only(y)
assert y.tolist() == [2, 3, 4, 5] and torch.keel.fallbacks() == {}
with torch.keel.configure(fallback="allow"):
    torch.ops.mine.native.both(y)
assert y.tolist() == [3, 4, 5, 6] and torch.keel.fallbacks() == {"mine::native.both": 1}
with pytest.raises(NotImplementedError, match=r"data_ptr\(\) cannot run on Keel"):
    torch.ops.mine.native.only(y)
