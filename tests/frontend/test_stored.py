"""What users stored with a release opens whole. `stored/format_1.pt` was written by commit 4f3a678."""

import pickle
from pathlib import Path

import torch


def test_a_checkpoint_of_format_1_opens_and_its_random_numbers_go_on():
    stored = torch.load(Path(__file__).with_name("stored") / "format_1.pt", weights_only=False)
    values = torch.arange(12.0).view(3, 4)
    assert (
        stored["weight"].is_keel and stored["weight"].cpu().equal(values) and stored["half"].cpu().equal(values.half())
    )
    assert stored["row"].data_ptr() == stored["weight"][1].data_ptr()
    from_state = torch.Generator("keel").set_state(stored["generator_state"])
    for generator in (stored["generator"], pickle.loads(stored["pickled"]), from_state):
        assert torch.randint(1000, (6,), device="keel", generator=generator).tolist() == stored["next_from_generator"]
    torch.keel.set_rng_state(stored["rng_state"])
    uniform, normal, dropped, order = stored["next_from_state"]
    assert torch.rand(4, device="keel").tolist() == uniform
    torch.testing.assert_close(torch.randn(4, device="keel").tolist(), normal, rtol=1e-5, atol=1e-6)
    assert torch.nn.functional.dropout(torch.ones(16, device="keel")).tolist() == dropped
    assert torch.randperm(8, device="keel").tolist() == order
