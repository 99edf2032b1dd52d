"""`torch.keel.Graph`: replays must do what the same code does eagerly."""

import copy
import gc
import random
import threading

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from programs import python

REPLAYS = 6  # enough for the launches to be timed, and then recorded


def captured(function, *args):
    graph = torch.keel.Graph()
    with torch.keel.graph(graph):
        result = function(*args)
    return graph, result


def test_nothing_runs_until_a_replay_which_reads_the_inputs_as_they_are_then():
    x, total = torch.zeros(5, device="keel"), torch.zeros(5, device="keel")
    graph, y = captured(lambda: total.add_(x * 2 + 1).cumsum(0))
    assert total.tolist() == [0] * 5
    with pytest.raises(RuntimeError, match="no values until the graph is replayed"):
        y.cpu()
    want = torch.zeros(5)
    for _ in range(REPLAYS):
        x.copy_(given := torch.randn(5))
        graph.replay()
        torch.testing.assert_close(y.cpu(), want.add_(given * 2 + 1).cumsum(0))


def network():
    layers = nn.Conv2d(2, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU(True), nn.Flatten(), nn.Linear(36, 3)
    return nn.Sequential(*layers)


@pytest.mark.parametrize("kind", ["SGD", "Adam", "AdamW"])
def test_a_whole_training_step(kind):
    theirs = network()
    ours = copy.deepcopy(theirs).to("keel")
    extra = {"SGD": {}, "Adam": {"capturable": True}, "AdamW": {"fused": True, "capturable": True}}[kind]
    common = {"lr": 0.01} | ({"momentum": 0.9} if kind == "SGD" else {})
    optimizers = {ours: getattr(torch.optim, kind)(ours.parameters(), **common, **extra)}
    optimizers[theirs] = getattr(torch.optim, kind)(theirs.parameters(), **common)

    def step(model, x, labels):
        optimizers[model].zero_grad()
        loss = nn.functional.cross_entropy(model(x), labels)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizers[model].step()
        return loss

    batches = [(torch.randn(6, 2, 5, 5), torch.randint(3, (6,))) for _ in range(REPLAYS + 1)]
    static = [each.to("keel") for each in batches[0]]
    step(ours, *static), step(theirs, *batches[0])
    graph, loss = captured(step, ours, *static)
    for batch in batches[1:]:
        torch._foreach_copy_(static, batch)
        graph.replay()
        torch.testing.assert_close(loss.cpu(), step(theirs, *batch), rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), check_device=False, rtol=1e-3, atol=1e-4)


def random_program(seed, given):
    """Ops in place and out of place, on whole tensors and parts, whose values stay exact."""
    dice, alive = random.Random(seed), list(given)
    parts = [lambda x: x, lambda x: x, lambda x: x[:2], lambda x: x[2:], lambda x: x[:, 1:3].t(), lambda x: x.t()[::2]]
    for _ in range(14):
        a, b = dice.choice(alive), dice.choice(alive)
        left, right = (dice.choice(parts[2:]) for _ in "ab") if dice.random() < 0.5 else parts[:2]
        match dice.randrange(8):
            case 0:
                alive.append(a + b)
            case 1:
                alive.append(a.t() - b.sum(0))
            case 2:
                left(a).add_(right(b) if a is not b else right(b).clone())
            case 3:
                left(a).copy_(right(b) * 2)
            case 4:
                left(a).fill_(dice.randrange(9))
            case 5:
                alive.append((a.remainder(3) @ b.remainder(2)).neg_())
            case 6:
                a.copy_(a.clone().sub_(b))
            case _:
                alive.append(torch.add(a, 1, out=a.new_empty(0)))
    return dice.sample(alive, 2)


@pytest.mark.parametrize("seed", range(12))
def test_random_programs_that_work_in_place(seed):
    theirs = [torch.randint(5, (4, 4)).double().float() for _ in range(3)]
    ours = [x.to("keel") for x in theirs]
    graph, results = captured(random_program, seed, ours)
    for _ in range(2):
        graph.replay()
        want = random_program(seed, theirs)
        assert [x.tolist() for x in (*results, *ours)] == [x.tolist() for x in (*want, *theirs)]


def test_random_numbers_advance_as_in_eager_mode():
    x, own = torch.ones(64, device="keel"), torch.Generator("keel")

    def draw():
        return nn.functional.dropout(x) + torch.rand(64, device="keel", generator=own) + torch.randn_like(x)

    def seeded(run):
        torch.manual_seed(1), own.manual_seed(2)
        return run()

    want = seeded(lambda: [draw().cpu() for _ in range(REPLAYS)])
    graph, y = seeded(lambda: captured(draw))
    for each in want:
        graph.replay()
        torch.testing.assert_close(y.cpu(), each)
    seeded(graph.replay)
    torch.testing.assert_close(y.cpu(), want[0])


def test_checkpointing_draws_the_same_numbers_twice():
    x = torch.ones(256, device="keel", requires_grad=True)

    def step():
        y = checkpoint(nn.functional.dropout, x, use_reentrant=False)
        return y, torch.autograd.grad(y.sum(), x)[0]

    (graph, (y, grad)), seen = captured(step), set()
    for _ in range(3):
        graph.replay()
        assert y.tolist() == grad.tolist()
        seen.add(tuple(y.tolist()))
    assert len(seen) == 3


def test_seeding_during_a_capture_is_refused():
    before = torch.keel.get_rng_state()
    with pytest.raises(RuntimeError, match="seeded"):
        captured(lambda: (torch.keel.manual_seed(0), torch.rand(3, device="keel")))
    assert torch.keel.get_rng_state().equal(before)


def test_a_host_tensor_is_read_again_at_each_replay():
    host, x = torch.zeros(3, dtype=torch.float64), torch.zeros(2, 3, device="keel")
    graph, y = captured(lambda: x.copy_(host) + host.to("keel", torch.float32) + torch.tensor([5.0], device="keel"))
    for value in (1, 2):
        host.fill_(value)
        graph.replay()
        assert y.tolist() == [[2 * value + 5] * 3] * 2


@pytest.mark.parametrize("read", [torch.Tensor.tolist, torch.nonzero, str, lambda _: torch.keel.synchronize()])
def test_reading_raises_and_the_device_goes_on(read):
    x, graph = torch.ones(3, device="keel"), torch.keel.Graph()
    with pytest.raises(RuntimeError, match="is capturing a graph"), torch.keel.graph(graph):
        read(y := x.add_(1) * 2)
    assert not torch.keel.is_current_stream_capturing() and x.tolist() == [1] * 3
    with pytest.raises(RuntimeError, match="that capture failed"):
        y.cpu()
    with pytest.raises(RuntimeError, match="no finished capture"):
        graph.replay()


def test_misuse():
    x = torch.ones(3, device="keel")
    graph, _ = captured(x.neg)
    for function, message in [
        (graph.capture_begin, "captured already"),
        (graph.capture_end, "not capturing"),
        (lambda: captured(graph.replay), "during a capture"),
        (lambda: captured(captured, x.neg), "already under way"),
        (lambda: captured(x.untyped_storage().resize_, 0), "cannot be captured"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            function()
    with pytest.warns(UserWarning, match="graph is empty"):
        captured(lambda: None)[0].replay()
    assert x.tolist() == [1] * 3


def test_an_optimizer_whose_step_is_not_all_on_the_device():
    weight = torch.ones(3, device="keel", requires_grad=True)
    weight.grad = torch.ones_like(weight)
    with pytest.raises(RuntimeError, match="capturable=True"):
        captured(torch.optim.Adam([weight]).step)
    with pytest.warns(UserWarning, match="one step before"):
        captured(torch.optim.SGD([weight], momentum=0.9).step)


def test_a_graph_keeps_its_tensors_and_gives_them_back():
    gc.collect()
    before = torch.keel.memory_allocated()
    x = torch.ones(1024, device="keel")
    graph, y = captured(lambda given: (given.repeat(16).exp().view(16, -1) - 1).sum(0), x)
    del x
    for _ in range(REPLAYS):
        graph.replay()
    torch.testing.assert_close(y.cpu(), torch.full((1024,), 16 * (torch.e - 1)))
    assert torch.keel.memory_allocated() == before + 2 * 4096
    del graph, y
    assert torch.keel.memory_allocated() == before


def test_a_bad_index_spoils_one_replay():
    table, index = torch.arange(4.0, device="keel"), torch.tensor([9], device="keel")
    graph, y = captured(lambda: table[index] + 1)
    graph.replay()
    with pytest.raises(IndexError):
        y.cpu()
    index.fill_(2)
    graph.replay()
    assert y.tolist() == [3]


def test_autocast_casts_the_weights_at_each_replay():
    layer, x = nn.Linear(4, 4, bias=False).to("keel"), torch.eye(4, device="keel")
    with torch.autocast("keel"), torch.no_grad():
        layer(x)
        graph, y = captured(layer, x)
        layer.weight.fill_(3)
        graph.replay()
    assert y.dtype is torch.float16 and y.tolist() == [[3] * 4] * 4


def test_compiled_code_can_be_captured():
    function, x = torch.compile(lambda x: x.add_(1).sin() * 2), torch.zeros(8, device="keel")
    function(x)
    graph, y = captured(function, x)
    graph.replay()
    torch.testing.assert_close(y.cpu(), torch.full((8,), 2.0).sin() * 2)


def test_other_threads_go_on_meanwhile():
    x, seen = torch.ones(3, device="keel"), []
    other = threading.Thread(target=lambda: seen.append((x + 1).tolist()))
    graph, y = captured(lambda: (other.start(), other.join(), x + 2)[-1])
    graph.replay()
    assert seen == [[2] * 3] and y.tolist() == [3] * 3


def test_graphed_callables_accumulate_gradients():
    theirs = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
    ours = copy.deepcopy(theirs).to("keel")
    sample = torch.zeros(3, 4, device="keel", requires_grad=True)
    samples = (sample,), (torch.zeros(3, 2, device="keel", requires_grad=True),)
    ours, head = torch.keel.make_graphed_callables(
        (ours, lambda y: {"loss": y.square().sum(), "top": y.argmax()}), samples
    )
    inputs, losses = [torch.randn(3, 4, requires_grad=True) for _ in range(3)], []
    moved = [x.detach().to("keel").requires_grad_() for x in inputs]
    for x in moved:
        losses.append(head(ours(x))["loss"])
        losses[-1].backward()
    want = [theirs(x).square().sum() for x in inputs]
    sum(want).backward()
    torch.testing.assert_close(losses, want, check_device=False)
    got, want = ([x.grad for x in each] for each in ((*moved, *ours.parameters()), (*inputs, *theirs.parameters())))
    torch.testing.assert_close(got, want, check_device=False)
    assert ours.eval()(torch.zeros(5, 4, device="keel")).shape == (5, 2)


def test_graphed_callables_refuse_what_they_would_get_wrong():
    x = torch.ones(3, device="keel", requires_grad=True)
    function = torch.keel.make_graphed_callables(torch.exp, (x,))
    with pytest.raises(RuntimeError, match="called again"):
        function(function(x)).sum().backward()
    with pytest.raises(RuntimeError, match="captured for the arguments"):
        function(x[:1])
    with pytest.raises(RuntimeError, match="its sample did not"):
        torch.keel.make_graphed_callables(torch.exp, (x.detach(),))(x)
    with pytest.raises(TypeError, match="only tensors"):
        torch.keel.make_graphed_callables(torch.exp, (1,))


def test_replays_go_on_through_spilling_and_a_loss():
    source = """
import torch, torch_keel
from torch_keel.drivers.errors import DriverLostError
from torch_keel.runtime import devices

losses = [DriverLostError("a loss made by the test")]

def lose(connection):
    if losses:
        raise losses.pop()

graph, x = torch.keel.Graph(), torch.zeros(2**20, device="keel")
with torch.keel.graph(graph):
    y = x.add_(1).flip(0)[:4].cumsum(0)
for turn in range(12):
    graph.replay()
    if turn == 4:
        devices.get(0).gate.ask("test", lose)
    if turn == 8:
        others = [torch.ones(2**20, device="keel") for _ in range(8)]
print(y.tolist(), torch.keel.memory_stats()["spilled"] > 0)
"""
    assert "[12.0, 24.0, 36.0, 48.0] True" in python("-c", source, KEEL_RECOVER="1", KEEL_MEMORY_LIMIT="24M").stdout
