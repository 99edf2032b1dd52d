import functools
import json

import pytest
import torch


def test_devices():
    assert torch.keel.is_available() and torch.keel.current_device() == 0
    for name in (None, 0, "keel", "keel:0", torch.device("keel")):
        assert torch.keel.get_device_properties(name).name == torch.keel.get_device_name()
    with pytest.raises(ValueError, match="Expected a keel device"):
        torch.keel.synchronize("cpu")
    for use in (torch.keel.set_device, torch.keel.get_device_name, lambda index: torch.ones(1).to(f"keel:{index}")):
        with pytest.raises(RuntimeError, match="99"):
            use(99)
    assert torch.keel.current_device() == 0


def test_memory_figures_follow_tensors():
    torch.keel.synchronize()
    torch.keel.reset_peak_memory_stats()
    x = torch.empty(2**20, device="keel")
    with_x = torch.keel.memory_allocated()
    assert torch.keel.max_memory_reserved() >= torch.keel.memory_reserved() >= x.nbytes
    del x
    assert torch.keel.memory_allocated() <= with_x - 2**22 and torch.keel.max_memory_allocated() >= with_x
    free, total = torch.keel.mem_get_info()
    assert 0 < free <= total and "MiB" in torch.keel.memory_summary()


def test_random_state():
    torch.manual_seed(7)
    state, first = torch.keel.get_rng_state(), torch.rand(4, device="keel").tolist()
    assert torch.keel.initial_seed() == 7 and torch.rand(4, device="keel").tolist() != first
    torch.keel.set_rng_state(state.to("keel"))
    with torch.random.fork_rng([0], device_type="keel"):
        torch.rand(4, device="keel")
    assert torch.rand(4, device="keel").tolist() == first


def test_configure_restores_and_a_bad_call_changes_nothing():
    before = torch.keel.get_settings()
    with torch.keel.configure(fallback="allow", fusion=False):
        assert torch.keel.get_settings() == before | {"fallback": "allow", "fusion": False}
    with pytest.raises(ValueError, match="warn"):
        torch.keel.configure(fusion=False, fallback="sometimes")
    with pytest.raises(TypeError, match="fallback, recover"):
        torch.keel.configure(colour="red")
    assert torch.keel.get_settings() == before


def test_events_say_why_they_cannot_be_timed():
    with pytest.raises(ValueError, match="enable_timing"):
        torch.keel.Event().elapsed_time(torch.keel.Event())
    with pytest.raises(ValueError, match="recorded"):
        torch.keel.Event(True).elapsed_time(torch.keel.Event(True))


def test_a_profile_counts_bytes_and_arithmetic():
    def amounts(function, *args):
        with torch.keel.profile() as profile:
            function(*args)
        assert profile.table().split()[:9] == "Op Launches GPU ms Share Mean us GB/s GFLOP/s".split()
        return [sum(event["args"][name] for event in profile.trace_events()) for name in ("bytes", "flops")]

    x = torch.ones(200, 64).to("keel")
    for rows in (200, 96, 120, 104):  # the later ones come from a template
        assert amounts(torch.add, x[:rows], x[0]) == pytest.approx([4 * 64 * (2 * rows + 1), 0], rel=0.01)
        assert amounts(torch.mm, x[:rows], x[:64])[1] == pytest.approx(2 * rows * 64 * 64, rel=0.01)
    heads = x[None, None]
    for is_causal in (False, True):
        attend = functools.partial(torch.nn.functional.scaled_dot_product_attention, is_causal=is_causal)
        assert amounts(attend, heads, heads, heads)[1] == pytest.approx(4 * 200 * 200 * 64 / (1 + is_causal), rel=0.01)


def test_profile(tmp_path):
    x = torch.ones(1000).to("keel")
    with torch.keel.profile() as profile:
        for _ in range(3):
            x + x
    (row,) = profile.rows()
    assert "add" in row.name and row.launches >= 3 and row.seconds > 0
    assert row.name in str(profile) and "Kernel" in profile.table("kernel")
    profile.export_chrome_trace(tmp_path / "trace.json")
    assert [event["name"] for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]] == [
        row.name
    ] * row.launches
