"""Runs pretrained models on Keel, with the CPU fallback off, and compares them with the CPU.

    python -m tools.pretrained [case ...]

It needs `transformers`, which downloads the weights from the Hugging Face Hub.
"""

import argparse
import copy
import os
import sys
import time

os.environ["KEEL_FALLBACK"] = "error"

import torch
import transformers

import torch_keel  # noqa: F401

TOLERANCE = 1e-3  # of a tensor's largest element
GREEDY = {"max_new_tokens": 16, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}


def _text():
    """Two rows of common tokens, the second of them shorter."""
    tokens = torch.tensor([[464, 2068, 7586, 2183, 1820, 1625, 1262, 1693], [1212, 1318, 1257, 1332, 1286, 0, 0, 0]])
    return {"input_ids": tokens, "attention_mask": (tokens != 0).long()}


def _prompts():
    return {name: x.flip(1) for name, x in _text().items()}  # padded on the left


def _images():
    return {"pixel_values": torch.nn.functional.interpolate(torch.randn(2, 3, 14, 14), 224, mode="bicubic")}


def _speech():
    return {"input_features": torch.randn(1, 80, 3000).cumsum(2).mul(0.02).tanh()}


def _labelled(inputs):
    return lambda: {**inputs(), "labels": torch.tensor([0, 1])}


def infer(model, inputs):
    with torch.inference_mode():
        return {name: x for name, x in model(**inputs).items() if isinstance(x, torch.Tensor)}


def generate(model, inputs):
    result = model.generate(**inputs, **GREEDY)
    return {"tokens": result.sequences, "logits": torch.stack(result.logits)}


def fine_tune(model, inputs):
    """One step, with no dropout, and the loss after it."""
    loss = model(**inputs).loss
    loss.backward()
    gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    torch.optim.SGD(model.parameters(), 1e-4).step()
    return {"loss": loss, "next loss": model(**inputs).loss, **gradients}


# name: (repository, class, inputs, task)
CASES = {
    "distilgpt2": ("distilbert/distilgpt2", "GPT2LMHeadModel", _prompts, generate),
    "bert": ("google-bert/bert-base-uncased", "BertForSequenceClassification", _labelled(_text), fine_tune),
    "vit": ("google/vit-base-patch16-224", "ViTForImageClassification", _images, infer),
    "whisper": ("openai/whisper-tiny", "WhisperForConditionalGeneration", _speech, generate),
    "t5": ("google-t5/t5-small", "T5ForConditionalGeneration", _text, generate),
    "smollm": ("HuggingFaceTB/SmolLM2-135M-Instruct", "LlamaForCausalLM", _prompts, generate),
    "dinov2": ("facebook/dinov2-small", "Dinov2Model", _images, infer),
    # Its gradients are no test: rounding flips some ReLUs, and the CPU differs from its own float64 by 4e-3.
    "resnet": ("microsoft/resnet-50", "ResNetForImageClassification", _images, infer),
    "wav2vec2": (
        "facebook/wav2vec2-base-960h",
        "Wav2Vec2ForCTC",
        lambda: {"input_values": torch.randn(1, 8000)},
        infer,
    ),
}


def differences(got, want):
    """For each tensor, the largest error as a part of its largest element. Integers must be equal."""
    largest = {name: x.abs().nan_to_num(posinf=0).max().item() for name, x in want.items() if x.is_floating_point()}
    # Some gradients are zero but for rounding, such as that of a key's bias in attention.
    floor = 1e-4 * max(largest.values())
    for name, theirs in want.items():
        ours = got[name].cpu()
        if ours.shape != theirs.shape or name not in largest:
            yield 0 if torch.equal(ours, theirs) else float("inf"), name
        else:
            error = torch.where(ours == theirs, 0, ours - theirs).abs().nan_to_num(float("inf")).max().item()
            yield error / max(largest[name], floor), name


def check(name):
    repository, kind, make, task = CASES[name]
    torch.manual_seed(0)
    model, inputs = getattr(transformers, kind).from_pretrained(repository, dtype=torch.float32).eval(), make()
    moved, start = copy.deepcopy(model).to("keel"), time.perf_counter()
    got = task(moved, {key: x.to("keel") for key, x in inputs.items()})
    torch.keel.synchronize()
    seconds = time.perf_counter() - start
    error, where = max(differences(got, task(model, inputs)))
    verdict = "matches" if error <= TOLERANCE else "DIFFERS"
    print(f"{repository}, {task.__name__}: {verdict}; worst of {len(got)}: {error:.1e} in {where}; {seconds:.0f} s")
    return error <= TOLERANCE


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="case", help=f"default: all of {', '.join(CASES)}")
    cases = parser.parse_args().cases or list(CASES)
    if unknown := [name for name in cases if name not in CASES]:
        parser.error(f"no such case: {', '.join(unknown)}")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return 0 if all([check(name) for name in cases]) else 1  # noqa: C419


if __name__ == "__main__":
    sys.exit(main())
