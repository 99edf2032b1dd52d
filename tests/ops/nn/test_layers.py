"""The fused ops that recurrent and transformer layers choose on an accelerator."""

import copy

import pytest
import torch
from torch import nn

from harness import same_as_cpu

CLOSE = {"rtol": 1e-4, "atol": 1e-5}


def infer(layer, *args, **kwargs):
    layers = {"cpu": layer.eval(), "keel": copy.deepcopy(layer).to("keel")}
    with torch.no_grad():
        same_as_cpu(lambda *a, **kw: layers[a[0].device.type](*a, **kw), *args, **kwargs, **CLOSE)


PADDING = torch.tensor([[False] * 5, [False, False, False, True, True]])


@pytest.mark.parametrize("norm_first, activation", [(False, "relu"), (True, "gelu")])
def test_encoder_layer_in_inference(norm_first, activation):
    layer = nn.TransformerEncoderLayer(8, 2, 16, activation=activation, batch_first=True, norm_first=norm_first)
    infer(layer, torch.randn(2, 5, 8), src_key_padding_mask=PADDING)
    infer(layer, torch.randn(2, 5, 8), src_mask=nn.Transformer.generate_square_subsequent_mask(5))


def test_self_attention_in_inference_gives_its_weights():
    x = torch.randn(2, 5, 8)
    layer = nn.MultiheadAttention(8, 2, batch_first=True)

    class Self(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = layer

        def forward(self, x, padding):
            return self.layer(x, x, x, key_padding_mask=padding)

    infer(Self(), x, PADDING)
