"""What a memory manager such as ComfyUI's asks of CUDA, to keep weights on the CPU and cast them in when needed."""

import threading

import torch

device = torch.device(torch.cuda.current_device())
assert device.type == "cuda" and torch.cuda.get_device_name(device)
assert torch.cuda.get_device_properties(device).major >= 8 and torch.cuda.is_bf16_supported()
for enable in ("enable_math_sdp", "enable_flash_sdp", "enable_mem_efficient_sdp", "allow_fp16_bf16_reduction_math_sdp"):
    getattr(torch.backends.cuda, enable)(True)


def free_bytes():
    stats = torch.cuda.memory_stats(device)
    unused = stats["reserved_bytes.all.current"] - stats["active_bytes.all.current"]
    return torch.cuda.mem_get_info(device)[0] + unused


@torch.inference_mode()
def sample():
    x, stream = torch.randn(1, 2, 8, 16), torch.cuda.Stream(device=device, priority=0)
    for stored in torch.float8_e4m3fn, torch.float8_e5m2, torch.bfloat16:
        weight = torch.randn(16, 16).to(stored)
        stream.wait_stream(torch.cuda.current_stream())
        with stream:
            cast = torch.empty_like(weight, dtype=torch.float16, device=device).copy_(weight, non_blocking=True)
        torch.cuda.current_stream().wait_stream(stream)
        assert cast.device == device and cast.equal(weight.to(device).half())
        heads = torch.nn.functional.linear(x.to(device, torch.float16), cast) / 8
        got, exact = torch.nn.functional.scaled_dot_product_attention(heads, heads, heads), heads.cpu().float()
        want = torch.nn.functional.scaled_dot_product_attention(exact, exact, exact)
        agreed.append(torch.allclose(got.cpu().float(), want, atol=1e-2))


agreed = []
(worker := threading.Thread(target=sample)).start()
worker.join()
assert agreed == [True] * 3

before, model = free_bytes(), torch.empty(2**24, dtype=torch.uint8, device=device)
assert free_bytes() <= before - 2**23
del model
torch.cuda.empty_cache()
torch.cuda.ipc_collect()
assert free_bytes() > before - 2**23
