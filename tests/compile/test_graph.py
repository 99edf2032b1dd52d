import copy
import logging

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import programs
from compiled import launches, peak_memory, same_as_eager
from harness import to_keel
from programs import python
from torch_keel.compile import graph
from torch_keel.settings import settings


@pytest.fixture
def notes(caplog):
    caplog.set_level(logging.INFO, "torch_keel.compile")
    return lambda word: sum(word in message for message in caplog.messages)


def test_other_devices_keep_their_back_end_and_importing_keel_leaves_dynamo_alone():
    code = """
import sys, torch, torch_keel
assert "torch._dynamo" not in sys.modules
import torch._inductor.compile_fx as inductor
seen = []
inductor.compile_fx = lambda module, *args, **kwargs: seen.append(module) or module
assert torch.compile(lambda x: x + 1)(torch.ones(2)).sum() == 4 and len(seen) == 1
assert torch.compile(lambda: torch.ones(2, device="keel") + 1, mode="reduce-overhead")().sum() == 4 and len(seen) == 1
"""
    programs.python("-c", code)


def test_training_with_batch_norm_and_autocast():
    eager = nn.Sequential(nn.Conv2d(2, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(72, 3)).to("keel")
    twin = copy.deepcopy(eager)
    compiled = torch.compile(twin, fullgraph=True)
    for _ in range(3):
        x = torch.randn(4, 2, 5, 5).to("keel", memory_format=torch.channels_last)
        for model in (eager, compiled):
            with torch.autocast("keel"):
                model(x).float().square().mean().backward()
    got, want = ([x.cpu() for x in (*(p.grad for p in net.parameters()), *net.buffers())] for net in (twin, eager))
    torch.testing.assert_close(got, want, rtol=1e-2, atol=1e-2)


def test_short_vectors_are_saved_as_one_tensor():
    def function(x):
        for width in (7, 6, 4, 3, 2):
            x = F.batch_norm(x[:, :width], None, None, training=True).tanh()
        return x

    x, saved = torch.randn(5, 8, requires_grad=True), []
    compiled = same_as_eager(function, x)
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each.shape), lambda _: None):
        compiled(to_keel(x))
    assert [shape for shape in saved if len(shape) == 1] == [(44,)]


def test_distributed_data_parallel(tmp_path):
    eager = nn.Sequential(nn.Linear(520, 520), nn.ReLU(), nn.Linear(520, 520)).to("keel")
    twin, x = copy.deepcopy(eager), torch.randn(1, 520).to("keel")
    torch.distributed.init_process_group("gloo", (tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        # Each layer fills a bucket, so Dynamo splits the graph between them.
        compiled = torch.compile(nn.parallel.DistributedDataParallel(twin, bucket_cap_mb=1))
        for model in (eager, compiled) * 2:
            model(x).sum().backward()
    finally:
        torch.distributed.destroy_process_group()
    torch.testing.assert_close(*([p.grad.cpu() for p in net.parameters()] for net in (twin, eager)))


def test_attention_with_dropout():
    def function(x):
        heads = x.view(2, 5, 2, 4).transpose(1, 2)
        return F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.3).transpose(1, 2).reshape(2, 5, 8)

    same_as_eager(function, torch.randn(2, 5, 8, requires_grad=True))


def test_dynamic_shapes_are_planned_once_they_repeat_and_few_are_kept(notes, monkeypatch):
    monkeypatch.setattr(graph, "_PLANNED_AT_ONCE", 2)
    monkeypatch.setattr(graph, "_MOST_SEGMENTS", 3)

    def function(x):
        return (x * x.shape[0]).view(-1)[: x.shape[0] + 1].sum()

    compiled = torch.compile(function, dynamic=True, fullgraph=True)
    for sizes, planned in [(range(4, 30), 1), ([4, 5] * 6, 1), ([5], 2), ([8, 9] * 8, 4), ([8, 9, 5, 4], 4)]:
        for size in sizes:
            same_as_eager(function, torch.randn(size, 3), compiled=compiled, calls=1)
        assert notes("launches") == planned


def test_graph_breaks_and_data_dependent_shapes():
    def function(x):
        y = x * 2
        if y.sum() > -1000:
            y = y + 1
        torch.keel.synchronize()
        return y[y > 0] * torch.keel.device_count()

    traced = []

    def watch(module, examples):
        traced.extend(node.meta.get("stack_trace") or "" for node in module.graph.nodes)
        return torch._dynamo.lookup_backend("keel")(module, examples)

    torch._dynamo.utils.counters.clear()
    same_as_eager(function, torch.randn(11, requires_grad=True), compiled=torch.compile(function, backend=watch))
    assert traced and not any("torch_keel" in trace for trace in traced)
    assert torch._dynamo.utils.counters["frames"]["total"] < 8  # none of Keel's own


@torch.library.custom_op("keel_tests::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return (x.cpu() * 2).to(x.device)


twice.register_fake(torch.empty_like)


def test_unknown_ops_and_those_that_need_the_host_run_eagerly_inside_the_graph(notes):
    def function(x):
        y = twice(x.abs() + 1) * torch.tensor([1.0, 2.0, 3.0], device=x.device)
        return (y[y > 5] + 1).relu(), x.cpu() + 1

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        compiled = same_as_eager(function, x := torch.randn(4, 3) * 9)
        assert {"abs+add", "add+relu"} <= set(launches(compiled, x))
    assert notes("index.Tensor runs eagerly") == 1


def test_an_op_that_falls_back_obeys_the_setting_and_is_counted_once(monkeypatch):
    @torch.library.custom_op("keel_tests::row_sums", mutates_args=(), device_types="cpu")
    def row_sums(x: torch.Tensor) -> torch.Tensor:
        return x.sum(1)

    row_sums.register_fake(lambda x: x.sum(1))
    compiled, x = torch.compile(lambda x: row_sums(x + 1) * 2), torch.eye(2).to("keel")
    monkeypatch.setattr(settings, "fallback", "allow")
    before = sum(torch.keel.fallbacks().values())
    assert compiled(x).sum().item() == 12
    assert sum(torch.keel.fallbacks().values()) == before + 1
    monkeypatch.setattr(settings, "fallback", "error")
    with pytest.raises(RuntimeError, match="fallback"):
        compiled(x)


def test_results_that_are_views_of_inputs_or_of_each_other():
    def function(x):
        y = x + 1
        return x[1:], y, y.t(), y.view(torch.int32), x[:0] * 2, torch.empty_like(x)[:0]

    x = torch.randn(5, 4)
    rest, y, turned, *_ = same_as_eager(function, x[1:])(given := to_keel(x[1:]))
    rest.zero_()
    y.fill_(7)
    assert not given[1:].any() and (turned == 7).all()


def test_aliased_inputs():
    def function(a, b):
        return a.add_(1) * b

    compiled = torch.compile(function)
    for parts in [lambda x: (x[:4], x[4:]), lambda x: (x[:4], x[2:6]), lambda x: (x[:4], x[:4])]:
        got, want = torch.arange(8.0).to("keel"), torch.arange(8.0)
        torch.compiler.reset()
        assert compiled(*parts(got)).cpu().equal(function(*parts(want))) and got.cpu().equal(want)


def test_as_strided_counts_from_the_storage():
    def function(x):
        return x.as_strided((2, 2), (1, 3), 1) * 2

    compiled, x = torch.compile(function), torch.arange(16.0)
    for start in (0, 4):
        same_as_eager(function, x[start : start + 8], compiled=compiled)


def test_conjugates():
    same_as_eager(lambda z: (z.conj() * z + 1).conj(), torch.randn(5, dtype=torch.complex64, requires_grad=True))


def test_a_gradient_may_arrive_conjugated_or_not():
    compiled, z = torch.compile(lambda z: z * z), torch.randn(5, dtype=torch.complex64, requires_grad=True)
    for after in (torch.clone, torch.conj):
        same_as_eager(lambda z: after(z * z), z, compiled=lambda z: after(compiled(z)), calls=1)


def test_activation_checkpointing_with_dropout():
    def function(x):
        return checkpoint(lambda x: F.dropout(x * x, 0.5) * x, x, use_reentrant=False)

    same_as_eager(function, torch.randn(50, requires_grad=True))


def test_a_generator_of_its_own():
    def function(x, generator):
        return x + torch.randn(3, device=x.device, generator=generator)

    x, compiled = torch.ones(3).to("keel"), torch.compile(function)
    ours, theirs = (torch.Generator("keel").manual_seed(1) for _ in range(2))
    for _ in range(2):
        assert compiled(x, ours).equal(function(x, theirs))


@pytest.mark.parametrize("make", [torch.optim.AdamW, lambda given: torch.optim.SGD(given, 0.1, momentum=0.9)])
def test_an_optimizer_step_is_one_launch_for_each_parameter(make):
    want = [nn.Parameter(torch.randn(size)) for size in (5, 7)]
    got = [nn.Parameter(p.detach().to("keel")) for p in want]
    theirs, ours = make(want), make(got)
    step = torch.compile(ours.step)
    for _ in range(4):
        for p, q in zip(want, got):
            p.grad = torch.randn_like(p)
            q.grad = p.grad.to("keel")
        theirs.step()
        step()
    torch.testing.assert_close([q.cpu() for q in got], want)
    # PyTorch 2.16 keeps a compiled optimizer's step counts on the device, where each is one more tensor to update.
    counts = sum(state["step"].is_keel for state in ours.state.values() if "step" in state)
    assert len(launches(step)) == 2 + counts


@pytest.mark.parametrize("layers", [6, 7])
def test_a_chain_of_any_length_is_one_plan(notes, layers):
    model = nn.Sequential(*(nn.Linear(16, 16) for _ in range(layers))).to("keel").requires_grad_(False)
    same_as_eager(model, torch.randn(16, 16))
    assert notes("in 1 plans") == notes("plans") == 1


def test_peak_memory_is_no_higher_than_in_eager_mode():
    sizes = [16, 64, 32, 128, 16, 64, 16]
    layers = [layer for pair in zip(sizes, sizes[1:]) for layer in (nn.Linear(*pair), nn.Softmax(1))]
    eager, x = nn.Sequential(*layers).to("keel"), torch.randn(256, 16).to("keel")

    def train(model):
        model(x).sum().backward()
        model.zero_grad()

    compiled = torch.compile(eager)
    for work in (train, torch.no_grad()(lambda model: model(x))):
        assert peak_memory(lambda: work(compiled)) <= peak_memory(lambda: work(eager))


@pytest.mark.parametrize(("mode", "dynamic"), [("nearest", False), ("bilinear", True)])
def test_interpolate_stays_one_op(mode, dynamic):
    def resized(x):
        return F.interpolate(x, scale_factor=2, mode=mode)

    x = torch.randn(2, 3, 5, 6, requires_grad=True)
    compiled = same_as_eager(resized, x, calls=1, compiled=torch.compile(resized, dynamic=dynamic))
    assert set(launches(compiled, x)) == {f"upsample_{mode}2d"}


def test_a_second_backward_pass_still_has_its_saved_tensors():
    x = torch.randn(6).to("keel").requires_grad_()
    compiled = torch.compile(lambda x: (x + 1) * (x - 1))
    compiled(x).sum().backward()  # the backward pass is compiled for a graph that is not kept
    y = compiled(x).sum()
    y.backward(retain_graph=True)
    y.backward()
    torch.testing.assert_close(x.grad.cpu(), 6 * x.detach().cpu())


def test_a_saved_vector_may_itself_be_the_gradient():
    class Squares(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            context.save_for_backward(x * 2)
            return x.square().sum()

        @staticmethod
        def backward(context, _):
            return context.saved_tensors[0]

    inputs = [torch.ones(3).to("keel").requires_grad_() for _ in range(9)]
    y = torch.compile(lambda: sum(Squares.apply(x) for x in inputs))()
    for _ in range(3):
        y.backward(retain_graph=True)
    assert all(x.grad.tolist() == [6] * 3 for x in inputs)


def test_a_literal_tensor_outlives_a_loss_of_the_device():
    source = """
import pytest, torch, torch_keel
from torch_keel.drivers.errors import DriverLostError
from torch_keel.runtime import devices

def lose(connection):
    raise DriverLostError("a loss made by the test")

compiled = torch.compile(lambda x: x * torch.tensor([1.0, 2.0], device="keel"))
for _ in range(2):
    assert compiled(torch.ones(2, device="keel")).tolist() == [1, 2]
    with pytest.raises(torch.keel.DeviceLostError):
        devices.get(0).gate.ask("test", lose)
print("restored")
"""
    assert "restored" in python("-c", source).stdout
