"""Times a model with the shapes of Llama 3 8B and random weights: a compiled token, and a prompt. Needs transformers.

python benchmarks/decoding.py [--four-bits] [--cache 256] [--prompt 4096]
"""

import argparse
import statistics
import time

import torch
from transformers import AutoModelForCausalLM, LlamaConfig, StaticCache

import torch_keel  # noqa: F401

LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128256}
LLAMA_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 8192}
GROUP = 64


class PackedLinear(torch.nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        codes = torch.randint(256, (outputs, inputs // 2), dtype=torch.uint8, device="keel")
        self.tiles = torch.nn.Buffer(torch._convert_weight_to_int4pack(codes, 8))
        self.scales = torch.nn.Buffer(torch.rand(inputs // GROUP, outputs, 2, device="keel").div(200).bfloat16())

    def forward(self, x):
        return torch._weight_int4pack_mm(x.flatten(0, -2), self.tiles, GROUP, self.scales).unflatten(0, x.shape[:-1])


def build(four_bits, shapes=LLAMA_8B):
    """The 16-bit weights of a packed layer never exist."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(
            LlamaConfig(**shapes), dtype=torch.bfloat16 if four_bits else torch.half
        )
    for name, module in list(model.named_modules()):
        if four_bits and isinstance(module, torch.nn.Linear):
            model.set_submodule(name, PackedLinear(module.in_features, module.out_features))
            continue
        for tensor in module.to_empty(device="keel", recurse=False).parameters(recurse=False):
            tensor.data.normal_(0, 0.02)
        for tensor in module.buffers(recurse=False):
            tensor.uniform_()
    return model.eval().requires_grad_(False)


def decoder(model, length):
    """A function that decodes one more token, and has been compiled."""
    cache, token = StaticCache(model.config, max_cache_len=length), torch.zeros(1, 1, dtype=torch.int64, device="keel")
    compiled = torch.compile(model, dynamic=False)
    model(token.repeat(1, 8), past_key_values=cache)
    compiled(token, past_key_values=cache)
    return lambda: compiled(token, past_key_values=cache)


def prompter(model, length):
    tokens = torch.randint(model.config.vocab_size, (1, length), device="keel")
    return lambda: model(tokens, logits_to_keep=1)


def milliseconds(step, warm_ups, runs):
    """The median. Each step ends by reading its best token."""
    times = []
    for _ in range(warm_ups + runs):
        start = time.perf_counter()
        step().logits.argmax().item()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times[warm_ups:])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--four-bits", action="store_true")
    parser.add_argument("--cache", type=int, default=256)
    parser.add_argument("--prompt", type=int, default=4096)
    options = parser.parse_args()
    with torch.no_grad():
        llama = build(options.four_bits)
        print(f"A token: {milliseconds(decoder(llama, options.cache), 40, 40):.2f} ms")
        print(f"A prompt of {options.prompt}: {milliseconds(prompter(llama, options.prompt), 2, 3):.0f} ms")
