from functools import partial

import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.nn.utils import rnn

from harness import same_as_cpu

CLOSE = {"rtol": 1e-4, "atol": 1e-5}
KINDS = [nn.LSTM, nn.GRU, nn.RNN, partial(nn.RNN, nonlinearity="relu")]


def weights_of(layer):
    return {name: p.detach().requires_grad_() for name, p in layer.named_parameters()}


def start_of(layer, batch):
    shape = (layer.num_layers * (1 + layer.bidirectional), batch, layer.hidden_size)
    first, second = (torch.randn(shape, requires_grad=True) for _ in range(2))
    return (first, second) if isinstance(layer, nn.LSTM) else first


@pytest.mark.parametrize("steps", [2, 7])
@pytest.mark.parametrize("kind", KINDS)
def test_layers_and_their_gradients(kind, steps):
    layer = kind(3, 4, num_layers=2, bidirectional=True)
    x = torch.randn(steps, 2, 3, requires_grad=True)
    same_as_cpu(lambda w, *args: functional_call(layer, w, args), weights_of(layer), x, start_of(layer, 2), **CLOSE)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_batch_first_without_biases_and_an_output_that_is_then_changed(mode):
    layer = nn.GRU(3, 4, bias=False, batch_first=True)

    def run(weights, x):
        with mode():
            output, last = functional_call(layer, weights, x)
            return output.relu_(), last

    same_as_cpu(run, weights_of(layer), torch.randn(2, 7, 3), **CLOSE)


@pytest.mark.parametrize("kind", KINDS[:2])
def test_a_gradient_of_a_gradient(kind):
    layer = kind(3, 4, bidirectional=True)

    def penalty(weights, x):
        return torch.autograd.grad(functional_call(layer, weights, x)[0].square().sum(), x, create_graph=True)

    same_as_cpu(penalty, weights_of(layer), torch.randn(3, 2, 3, requires_grad=True), **CLOSE)


def test_a_vectorised_jacobian():
    def jacobian(weights, x):
        return torch.autograd.functional.jacobian(lambda x: functional_call(layer, weights, x)[0], x, vectorize=True)

    layer = nn.RNN(3, 4)
    same_as_cpu(jacobian, weights_of(layer), torch.randn(3, 2, 3), **CLOSE)


@pytest.mark.parametrize("lengths", [[3, 7, 1, 6], [2, 2, 1, 1]])
@pytest.mark.parametrize("kind", KINDS[:2])
def test_packed_sequences(kind, lengths):
    def packed(weights, x, start):
        output, last = functional_call(layer, weights, (rnn.pack_padded_sequence(x, lengths, False, False), start))
        return output.data, last

    layer = kind(3, 4, num_layers=2, bidirectional=True)
    same_as_cpu(packed, weights_of(layer), torch.randn(7, 4, 3, requires_grad=True), start_of(layer, 4), **CLOSE)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_projections():
    layer = nn.LSTM(3, 4, proj_size=2)
    same_as_cpu(lambda weights, x: functional_call(layer, weights, x), weights_of(layer), torch.randn(4, 2, 3), **CLOSE)


def test_dropout_falls_between_layers_in_training_alone():
    layer, x = nn.LSTM(3, 4, 2, dropout=1.0).to("keel"), torch.randn(4, 2, 3).to("keel")
    assert layer(x)[0].equal(layer(-x)[0]) and layer(x)[0].any()
    assert not layer.eval()(x)[0].equal(layer(-x)[0])


def test_states_for_different_numbers_of_layers_are_refused():
    x, weight = torch.ones(2, 2, 2, device="keel"), torch.ones(8, 2, device="keel")
    with pytest.raises(RuntimeError, match="differ in their layers"):
        torch.lstm(x, [x, x[:1]], [weight] * 4, False, 2, 0.0, False, False, False)
