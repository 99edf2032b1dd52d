"""The many ways in which scripts, old and new, ask for CUDA. Each must end on Keel."""

import contextlib
import io
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from inspect import isfunction, signature

import pytest
import torch
from torch.cuda.amp import GradScaler, autocast


def saved(value, save=torch.save):
    file = io.BytesIO()
    save(value, file)
    return io.BytesIO(file.getvalue())


@torch.compile(backend="eager", fullgraph=True)
def square(matrix, device_type):
    with torch.autocast(device_type, enabled=device_type == "cuda" and torch.cuda.is_available()):
        return matrix @ matrix.T


x = torch.arange(4.0)
placed = [
    x.cuda(),
    x.cuda(0, non_blocking=True),
    x.to("cuda:0"),
    x.to(0),
    x.long().to(device="cuda", dtype=torch.float32),
    x.type(torch.cuda.FloatTensor),
    x.type("torch.cuda.FloatTensor"),
    torch.cuda.FloatTensor([0, 1, 2, 3]),
    torch.cuda.FloatTensor(x.cuda()),
    torch.vmap(lambda y: y.to("cuda"))(x),
    torch.nested.nested_tensor([x], layout=torch.jagged).to("cuda").values(),
    torch.tensor([0.0, 1, 2, 3], device="cuda"),
    torch.as_tensor(x.numpy(), device=torch.device("cuda", torch.cuda.current_device())),
    torch.arange(4.0, device="cuda"),
    torch.empty_like(x, device="cuda").copy_(x),
    torch.empty(4, pin_memory=True).copy_(x).cuda(),
    ThreadPoolExecutor().submit(x.cuda).result(),
    torch.compile(lambda y: y * y.is_cuda + torch.zeros(4, device="cuda"), backend="aot_eager")(x.cuda()),
]
with torch.device("cuda"):
    placed.append(torch.arange(4.0))
with torch.inference_mode():
    placed += [x.to("cuda"), x.clone().to(device="cuda:0"), torch.tensor(x.tolist(), device="cuda")]
torch.set_default_tensor_type(torch.cuda.FloatTensor)
placed += [torch.arange(4.0), torch.Tensor(x.tolist())]
torch.set_default_tensor_type(torch.FloatTensor)
assert torch.ones(1).is_cpu and torch.Tensor(1).is_cpu
with torch.cuda.device("cuda:0"), torch.cuda.stream(torch.cuda.Stream()), torch.cuda.nvtx.range("work"):
    placed.append(x.cuda())
torch.cuda.current_stream().synchronize()
for location in ("cuda", "cuda:0", torch.device("cuda"), lambda storage, _: storage.cuda(), {"cpu": "cuda:0"}):
    placed.append(torch.load(saved(x), map_location=location))
assert torch.load(saved(x.cuda()), map_location={"cuda:0": "cpu"}).is_cpu
if hasattr(torch.jit, "load"):  # PyTorch 2.16 has none
    assert torch.jit.load(saved(torch.jit.script(torch.nn.Linear(1, 1)), torch.jit.save), "cuda").weight.is_keel
for number, tensor in enumerate(placed):
    assert tensor.device == torch.device("keel:0") and tensor.is_cuda and tensor.cpu().equal(x), number
assert isinstance(placed[0], torch.cuda.FloatTensor) and not x.is_cuda

kind = placed[0].device.type
assert kind == "cuda" and kind == "keel" and not kind != "cuda" and kind != "cpu" and x.device.type != "cuda"
assert type(torch.load(saved(kind))) is str
with contextlib.suppress(ModuleNotFoundError):
    import yaml

    assert yaml.safe_dump([kind]) == yaml.dump([kind]) == "- keel\n"
assert square(x[None].cuda(), kind).dtype == torch.float16 and square(x[None], "cpu").dtype == torch.float32
with torch.autocast(kind):  # PyTorch would turn it off, if it took this for CUDA
    assert torch.is_autocast_enabled()

draws = [torch.rand(4, device="cuda", generator=torch.Generator("cuda").manual_seed(1)).cpu() for _ in range(2)]
assert draws[0].equal(draws[1])
assert torch.cuda.get_device_name(0) == torch.cuda.get_device_properties("cuda").name
assert torch.cuda.get_device_capability()[0] >= 8 and torch.cuda.is_bf16_supported()

model = torch.nn.DataParallel(torch.nn.Linear(4, 4)).cuda()
with autocast():
    assert torch.is_autocast_enabled() and model(x[None].cuda()).dtype == torch.float16
    in_float32 = torch.amp.custom_fwd(lambda context, y: y, device_type="cuda", cast_inputs=torch.float32)
    assert in_float32(model, x.half().cuda()).dtype == torch.float32
assert GradScaler().is_enabled()
torch.set_autocast_enabled(True)
assert torch.is_autocast_enabled("keel")
torch.set_autocast_enabled("cuda", False)

with torch.autograd.profiler.emit_nvtx(), torch.cuda.profiler.profile():
    stats = torch.cuda.memory_stats()
assert stats["active_bytes.all.peak"] > stats["num_alloc_retries"]
# Whatever can be called without arguments either works or says why not.
for name in torch.cuda.__all__:
    function = getattr(torch.cuda, name)
    if isfunction(function) and all(p.default is not p.empty for p in signature(function).parameters.values()):
        try:
            function()
        except NotImplementedError as error:
            assert "cannot run on Keel" in str(error), name

store = torch.distributed.FileStore(os.path.join(sys.argv[1], "store"), 1)
torch.distributed.init_process_group("nccl", store=store, rank=0, world_size=1)
torch.distributed.all_reduce(placed[0])
assert torch.distributed.get_backend() == "gloo" and placed[0].cpu().equal(x)
assert torch.distributed.init_device_mesh("cuda", (1,)).device_type == "keel"
torch.distributed.destroy_process_group()

captured, counter = torch.cuda.CUDAGraph(), torch.zeros(2, device="cuda")
with torch.cuda.graph(captured, pool=torch.cuda.graph_pool_handle(), stream=torch.cuda.Stream()):
    assert torch.cuda.is_current_stream_capturing()
    counter += 1
captured.replay()
assert counter.tolist() == [1, 1] and torch.cuda.make_graphed_callables(torch.neg, (counter,))(counter).sum() == -2
with pytest.raises(NotImplementedError, match="CUDA extensions cannot run on Keel"):
    from torch.utils.cpp_extension import load_inline

    load_inline("kernel", "", cuda_sources="__global__ void kernel() {}")

for imports in ("torch", "torch_keel, torch"):
    child = [sys.executable, "-c", f"import {imports}; print(torch.empty(1, device='cuda').device)"]
    assert subprocess.check_output(child, text=True).strip() == "keel:0"
