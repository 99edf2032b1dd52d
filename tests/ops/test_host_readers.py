"""Each of these would crash the process if PyTorch's own code for it ran on Keel's tensors."""

import pytest
import torch

from harness import same_as_cpu, to_keel

aten = torch.ops.aten


def sobol():
    engine = torch.quasirandom.SobolEngine(3)
    return engine.quasi, engine.sobolstate


def sampled():
    return torch.randn(1, 2, 3, 3, requires_grad=True), torch.rand(1, 2, 2, 2, requires_grad=True), 0, 0, False


THROUGH_THE_CPU = {
    "choose_qparams_optimized": lambda: (torch.randn(64), 64, 200, 0.16, 8),
    "_saturate_weight_to_fp16": lambda: (torch.tensor([[1e6, -1e6], [1.0, 2.0]]),),
    "_rowwise_prune": lambda: (torch.randn(4, 4), torch.arange(4) > 1, torch.int32),
    "_grid_sampler_2d_cpu_fallback": sampled,
    "_sobol_engine_draw": lambda: (sobol()[0], 4, sobol()[1], 3, 0, torch.float32),
    "_sobol_engine_ff_": lambda: (sobol()[0], 4, sobol()[1], 3, 0),
    "_sobol_engine_initialize_state_": lambda: (torch.zeros(3, 30, dtype=torch.int64), 3),
    "_sobol_engine_scramble_": lambda: (sobol()[1], torch.randint(2, (3, 30, 30)).tril(), 3),
}


@pytest.mark.parametrize("name", THROUGH_THE_CPU)
def test_it_runs_on_the_cpu_if_that_is_allowed(name):
    op, args = getattr(aten, name), THROUGH_THE_CPU[name]()
    with pytest.raises(NotImplementedError, match=f"{name}.*fallback is off"):
        op(*map(to_keel, args))
    with torch.keel.configure(fallback="allow"):
        same_as_cpu(op, *args)


def test_those_that_keel_can_do_itself():
    same_as_cpu(torch._reshape_from_tensor, torch.randn(6, requires_grad=True), torch.tensor([2, 3]))
    same_as_cpu(lambda out: aten.range.out_(1, 4, out=out), torch.empty(4))
    statistics = [torch.rand(3) for _ in range(4)]
    same_as_cpu(lambda *args: aten._batch_norm_no_update(*args, 0.1, 1e-5)[0], torch.randn(2, 3, 4), *statistics)


@pytest.mark.parametrize("sizes", [[2, 1], [2, 2, 1]])
def test_the_sizes_of_packed_sequences_may_be_on_the_device(sizes):
    def run(x, sizes, first, *weights):
        return torch.gru(x, sizes, first, weights, True, 1, 0.0, False, False)

    weights = torch.nn.GRU(2, 2).parameters()
    same_as_cpu(run, torch.randn(sum(sizes), 2), torch.tensor(sizes), torch.zeros(1, 2, 2), *weights)


def test_packed_weights_are_refused():
    x = torch.ones(2, 2, device="keel")
    for attempt in (lambda: torch.fbgemm_pack_gemm_matrix_fp16(x), lambda: torch.fbgemm_linear_fp16_weight(x, x, x)):
        with pytest.raises(NotImplementedError, match="on the CPU alone"):
            attempt()


def test_a_storage_can_be_written_to_an_archive(tmp_path):
    writer = torch._C.PyTorchFileWriter(str(tmp_path / "a.zip"))
    writer.write_record("x", torch.arange(4, dtype=torch.uint8, device="keel").untyped_storage(), 4)
    writer.write_end_of_file()
    assert torch._C.PyTorchFileReader(str(tmp_path / "a.zip")).get_record("x") == bytes(range(4))


def test_a_decomposition_is_not_handed_tensors_of_two_devices():
    x = torch.ones(2, 2, device="keel")
    with pytest.raises(RuntimeError, match="cudnn_batch_norm_backward.*same device"):
        aten.cudnn_batch_norm_backward(x.cpu(), x.cpu(), x[0].cpu(), None, None, None, None, 0.1, x)
