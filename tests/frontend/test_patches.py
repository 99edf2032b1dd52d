"""One test or more for each trap in PyTorch that a patch removes. They fail when PyTorch moves the trap."""

import _thread
import copy
import io
import json
import pickle
import time
import types
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from torch_keel.frontend.patches import compiled_generation


def reloaded(value, zipped=True):
    file = io.BytesIO()
    torch.save(value, file, _use_new_zipfile_serialization=zipped)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=zipped)  # PyTorch 2.16 has it for zip files alone


@pytest.mark.parametrize(
    "duplicate",
    [
        copy.deepcopy,
        reloaded,
        lambda value: reloaded(value, zipped=False),
        lambda value: pickle.loads(pickle.dumps(value)),
    ],
)
def test_copies_keep_values_and_device(duplicate):
    base = torch.arange(12.0).to("keel")
    originals = [base, base.view(3, 4).t()[1:], base[:0], torch.empty(0, device="keel")]
    copies = duplicate(originals)
    for original, twin in zip(originals, copies):
        assert twin.device == original.device and twin.stride() == original.stride()
        assert twin.tolist() == original.tolist()
    copies[0].zero_()
    assert base[5].item() == 5


def test_a_checkpoint_keeps_shared_storage():
    base = torch.arange(4.0).to("keel")
    whole, part = reloaded([base, base[2:]])
    part.zero_()
    assert whole.tolist() == [0, 1, 0, 0]


def test_storages():
    storage = torch.UntypedStorage([1, 2, 3, 4], device="keel")
    assert storage.device == torch.device("keel:0") and storage.clone().tolist() == [1, 2, 3, 4]
    assert storage.new().nbytes() == 0 and storage.to(device="cpu", non_blocking=True).tolist() == [1, 2, 3, 4]
    storage._byteswap(2)
    assert storage.tolist() == [2, 1, 4, 3]
    with pytest.raises(RuntimeError, match="negative"):
        torch.UntypedStorage(-1, device="keel")
    assert torch.UntypedStorage(3).resize_(5).nbytes() == 5


@pytest.mark.skipif(not hasattr(torch.UntypedStorage, "_swap_data_ptr_"), reason="needs a newer PyTorch")
def test_a_storage_can_be_emptied_and_refilled():
    x = torch.arange(4.0).to("keel")
    view = x[2:]
    assert x.untyped_storage().resize_(0).size() == 0
    assert view.untyped_storage().resize_(16).nbytes() == 16
    x.copy_(torch.arange(4.0))
    assert view.tolist() == [2, 3]


def test_lazy_clone():
    x = torch.arange(4.0).to("keel")
    clone = torch._lazy_clone(x[1:])
    x.zero_()
    assert clone.tolist() == [1, 2, 3]


def test_copies_honour_lazy_bits():
    z = torch.randn(5, dtype=torch.complex64)
    assert z.to("keel").conj().cpu().equal(z.conj())
    assert z.to("keel").conj().imag.cpu().equal(-z.imag)


def test_moving_a_module_keeps_its_parameters():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    weight = model[1].weight = model[0].weight
    for device in ("keel", "cpu"):
        model.to(device)
        assert model[0].weight is model[1].weight is weight and weight.device.type == device


def test_a_lazy_module_can_be_moved_before_its_first_call():
    model = nn.LazyLinear(3).to("keel").half()
    with pytest.raises(RuntimeError, match="uninitialized"):
        _ = model.weight.shape
    assert model(torch.ones(2).half().to("keel")).shape == (3,) and model.weight.is_keel


@pytest.mark.parametrize("kind", [KeyError, KeyboardInterrupt])
def test_an_exception_in_a_backward_hook_reaches_the_caller(kind):
    def fail(gradient):
        raise kind("from the hook")

    x = torch.ones(2).to("keel").requires_grad_()
    y = x * 2
    y.register_hook(fail)
    with pytest.raises(kind, match="from the hook"):
        y.sum().backward()
    (x * 3).sum().backward()
    assert x.grad.tolist() == [3, 3]


def test_ctrl_c_never_aborts_in_the_guard():
    x = torch.ones(1).to("keel").requires_grad_()
    for _ in range(50):
        with pytest.raises(KeyboardInterrupt):
            _thread.start_new_thread(lambda: (time.sleep(1e-3), _thread.interrupt_main()), ())
            for _ in range(10_000):
                [x.t() for _ in range(20)]  # autograd asks the guard about each
                torch.keel.synchronize()


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_repeats_dropout(reentrant):
    x = torch.ones(64).to("keel").requires_grad_()
    y = checkpoint(lambda x: nn.functional.dropout(x), x, use_reentrant=reentrant)
    y.sum().backward()
    assert x.grad.tolist() == y.tolist() and set(y.tolist()) == {0, 2}


def test_pinned_memory():
    x = torch.arange(4.0)
    pinned = x.pin_memory()
    assert pinned.is_pinned() and pinned[1:].is_pinned() and not x.is_pinned()
    assert pinned.to("keel", non_blocking=True).to("cpu", non_blocking=True).equal(x)
    (batch,) = torch.utils.data.DataLoader(x, 4, pin_memory=True)
    assert batch.is_pinned() and batch.equal(x)


def test_pinned_factories():
    made = [torch.empty(3, pin_memory=True), torch.arange(3.0, pin_memory=True), torch.tensor([1.0], pin_memory=True)]
    made += [torch.zeros_like(made[0], pin_memory=True), torch.ones(2).new_full((2,), 7, pin_memory=True)]
    assert all(x.is_pinned() and x[:1].is_pinned() and not x.clone().is_pinned() for x in made)
    assert made[1].to("keel", non_blocking=True).tolist() == [0, 1, 2]
    x = torch.tensor([2.0, 3.0], device="keel", requires_grad=True)
    with torch.autograd.graph.save_on_cpu(pin_memory=True, device_type="keel"):
        loss = (x * x).sum()
    assert torch.autograd.grad(loss, x)[0].tolist() == [4, 6]


def test_dlpack_shares_memory():
    x = torch.zeros(4, 3, device="keel")
    shared = torch.from_dlpack(x[1:, 1:])
    shared.add_(1)
    assert shared.device == x.device and x.sum().item() == 6
    del x
    assert torch.from_dlpack(shared, device="cpu").equal(torch.ones(3, 2)) and (shared * 2).sum().item() == 12


def test_generators():
    generator = torch.Generator("keel").manual_seed(5)
    assert generator.device == torch.device("keel:0") and isinstance(generator, torch.Generator)
    twins = [generator.clone_state(), copy.deepcopy(generator), pickle.loads(pickle.dumps(generator))]
    expected = torch.rand(4, device="keel", generator=generator).tolist()
    assert all(torch.rand(4, device=twin.device, generator=twin).tolist() == expected for twin in twins)
    assert type(torch.Generator()) is type(torch.default_generator)
    assert isinstance(torch.default_generator, torch.Generator)


def test_torch_accelerator():
    accelerator = torch.accelerator
    x = torch.ones(1000, device=accelerator.current_accelerator()) + 1
    accelerator.synchronize()
    assert x.is_keel and accelerator.current_stream().query()
    assert accelerator.memory_allocated() == torch.keel.memory_allocated() >= 4000
    assert accelerator.get_memory_info()[1] == torch.keel.mem_get_info()[1]
    assert torch.float16 in accelerator.get_device_capability()["supported_dtypes"]
    with pytest.raises(RuntimeError, match="99"):
        accelerator.set_device_index(99)


def test_generic_streams_and_events():
    start, end = torch.Event(enable_timing=True), torch.Event("keel", enable_timing=True)
    with torch.Stream() as stream:
        start.record()
        x = torch.ones(1000, device="keel") + 1
        x.record_stream(stream)
        stream.record_event(end)
    assert start.elapsed_time(end) >= 0 and end.query()
    assert isinstance(stream, torch.Stream) and torch.Stream("cpu").device.type == "cpu"


def test_torch_profiler_shows_gpu_time(tmp_path):
    x = torch.ones(1000).to("keel")
    activities = [torch.profiler.ProfilerActivity.CPU, torch.profiler.ProfilerActivity.PrivateUse1]
    with torch.profiler.profile(activities=activities) as profile:
        x + x
    times = {event.key: event.self_device_time_total for event in profile.key_averages()}
    assert "aten::add" in times and any(key.startswith("keel::") and time > 0 for key, time in times.items())
    assert "keel::" in profile.key_averages().table(sort_by="self_device_time_total")
    profile.export_chrome_trace(str(tmp_path / "trace.json"))
    assert any(event["pid"] == "keel:0" for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"])


def test_safetensors(tmp_path):
    safetensors = pytest.importorskip("safetensors")
    from safetensors.torch import load_file, save_file

    x, path = torch.arange(6.0).view(3, 2), tmp_path / "x.safetensors"
    save_file({"x": x.to("keel")}, path)
    with safetensors.safe_open(path, "pt", device="keel:0") as file:
        rows = file.get_slice("x")[1:]
    whole = load_file(path, device="keel")["x"]
    assert rows.is_keel and rows.cpu().equal(x[1:]) and whole.is_keel and whole.cpu().equal(x)
    assert load_file(path)["x"].is_cpu


def test_other_processes_get_copies(monkeypatch):
    x = torch.arange(4.0).to("keel")
    message = ForkingPickler.dumps([x[1:], torch.empty(0, device="keel")])
    twin, empty = pickle.loads(message)
    assert twin.is_keel and twin.tolist() == [1, 2, 3] and empty.is_keel
    assert x.cpu().numpy().tobytes() in bytes(message)  # it needs nothing that the sender must keep alive
    with pytest.raises(RuntimeError, match="cannot share"):
        x.share_memory_()
    assert pickle.loads(ForkingPickler.dumps(x.cpu())).is_shared()
    monkeypatch.setattr(torch.utils.data, "get_worker_info", lambda: "a worker")
    assert torch.utils.data.default_collate([x, x]).tolist() == [x.tolist()] * 2


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("padding", [[[0, 0, 1], [0, 0, 0]], [[1, 0, 0], [0, 0, 0]]])
def test_an_encoder_with_padding_in_inference(padding):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 2, nn.LayerNorm(8)).eval()
    x, padding = torch.randn(2, 3, 8), torch.tensor(padding).bool()
    with torch.no_grad():
        expected = encoder(x, src_key_padding_mask=padding)
        got = encoder.to("keel")(x.to("keel"), src_key_padding_mask=padding.to("keel"))
    torch.testing.assert_close(got.cpu(), expected)


def test_generate_compiles_on_keel_if_its_other_conditions_hold():
    class GenerationMixin:
        def __init__(self, device, is_static):
            self.device, self.is_static = torch.device(device), is_static

        def _valid_auto_compile_criteria(self):
            return self.device.type == "cuda" and self.is_static

    compiled_generation._patch(types.SimpleNamespace(GenerationMixin=GenerationMixin))
    models = [GenerationMixin("keel", True), GenerationMixin("keel", False), GenerationMixin("cpu", True)]
    assert [model._valid_auto_compile_criteria() for model in models] == [True, False, False]


@pytest.mark.parametrize("values", [[1.5, -2.25], [1e-6, 3e9], [4.0, float("nan")]])
def test_printing_needs_no_float64_on_the_device(values):
    seen = []

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(result := function(*args, **(kwargs or {})))
            return result

    x = torch.tensor(values)
    on_device = x.to("keel")
    with Watch():
        text = torch._tensor_str._str(on_device)
    assert text == repr(x)[:-1] + ", device='keel:0')"
    assert {each.device.type for each in seen if getattr(each, "dtype", None) is torch.float64} == {"cpu"}
