"""What only a whole process shows: interrupts, forks, exits, missing drivers, caches and the validation layer."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import torch_keel
from programs import no_driver
from torch_keel.drivers.vulkan import api
from torch_keel.runtime import disk_cache
from torch_keel.settings import Settings, settings


def run(source, **variables):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(Path(torch_keel.__file__).parents[1]), *sys.path])}
    program = "import torch, torch_keel\n" + textwrap.dedent(source)
    done = subprocess.run(
        [sys.executable, "-c", program], env=environment | variables, capture_output=True, text=True, timeout=280
    )
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork and SIGINT")
def test_interrupts_forks_and_exit_with_work_in_flight():
    said = run("""
        import os, random, signal, threading
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
        x = torch.zeros(300, device="keel")
        (x + 1).sum().item()
        for turn in range(150):
            try:
                threading.Timer(random.uniform(0.0005, 0.004), os.kill, (os.getpid(), signal.SIGINT)).start()
                while True:
                    x = x + 1
                    torch.ones(70).to("keel").cpu()
            except KeyboardInterrupt:
                pass
            values = x.cpu()
            assert (values == values[0]).all()
        if not (child := os.fork()):
            try:
                x + 1
            except RuntimeError as error:
                print(error, flush=True)
            os._exit(0)
        os.waitpid(child, 0)

        def work():
            while True:
                x.add_(1)

        threading.Thread(target=work, daemon=True).start()
        for _ in range(500):
            x + 1
    """)
    assert "forked process" in said and "Traceback" not in said


def test_without_a_driver_import_works_and_first_use_says_what_to_do(tmp_path):
    source = """
        assert not torch.keel.is_available()
        try:
            torch.ones(1).to("keel")
        except RuntimeError as error:
            print(error)
    """
    assert "no usable GPU" in run(source, **no_driver(tmp_path))


def test_a_training_step_is_silent_under_the_validation_layer():
    layer = "VK_LAYER_KHRONOS_validation"
    if layer not in [
        api.text(each.layerName) for each in api.listing("vkEnumerateInstanceLayerProperties", "VkLayerProperties")
    ]:
        pytest.skip("the Khronos validation layer is not installed")
    source = """
        from torch import nn
        model = nn.Sequential(nn.Conv2d(1, 8, 3, 1, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten())
        optimizer = torch.optim.Adam(model.to("keel").parameters())
        nn.functional.cross_entropy(model(torch.rand(4, 1, 8, 8).to("keel")), torch.arange(4).to("keel")).backward()
        optimizer.step()
        torch.keel.synchronize()
    """
    said = run(source, VK_INSTANCE_LAYERS=layer)
    assert "Validation" not in said and "VUID" not in said, said


def test_a_damaged_or_unwritable_cache_is_passed_over(tmp_path, monkeypatch):
    monkeypatch.setattr(settings, "cache_dir", tmp_path)
    disk_cache.write("a", b"pipelines")
    assert disk_cache.read("a") == b"pipelines"
    (tmp_path / "a").write_bytes((tmp_path / "a").read_bytes()[:-1])
    assert disk_cache.read("a") == b""
    monkeypatch.setattr(settings, "cache_dir", tmp_path / "a" / "below a file")
    disk_cache.write("b", b"pipelines")
    assert disk_cache.read("b") == b""


@pytest.mark.parametrize(
    ("name", "valid"), [("fallback", "warn, allow, error"), ("recover", "0, 1"), ("memory_limit", "512M")]
)
def test_a_bad_variable_names_the_valid_values(monkeypatch, name, valid):
    monkeypatch.setenv(f"KEEL_{name.upper()}", "maybe")
    with pytest.raises(ValueError, match=f"KEEL_{name.upper()}.*{valid}"):
        getattr(Settings(), name)


def test_a_killed_program_keeps_its_kernels_and_pipelines(tmp_path):
    source = """
        import os, time
        from torch_keel.plans import programs
        from torch_keel.runtime import disk_cache

        traced, trace, disk_cache._SAVE_AFTER = [], programs.trace_kernel, 0
        programs.trace_kernel = lambda *args: traced.append(args) or trace(*args)
        x = torch.arange(12.0).view(3, 4)
        y = x.to("keel")
        torch.testing.assert_close((y.sin() @ y.T).softmax(0).cpu(), (x.sin() @ x.T).softmax(0))
        while not any(name.startswith("pipelines") for name in os.listdir(os.environ["KEEL_CACHE_DIR"])):
            time.sleep(0.01)
        print("traced", bool(traced), flush=True)
        os._exit(0)
    """
    assert "traced True" in run(source, KEEL_CACHE_DIR=str(tmp_path))
    assert "traced False" in run(source, KEEL_CACHE_DIR=str(tmp_path))


def test_the_cache_drops_its_least_used_files_and_no_others(tmp_path, monkeypatch):
    monkeypatch.setattr(settings, "cache_dir", tmp_path)
    monkeypatch.setattr(disk_cache, "MOST_BYTES", 35_000)
    monkeypatch.setattr(disk_cache, "_until_trim", 0)
    for age, name in enumerate(["kernel-3", "kernel-2", "kernel-1", "notes.txt"]):
        disk_cache.write(name, bytes(10_000))
        os.utime(tmp_path / name, (0, 100 - age))
    assert disk_cache.read("kernel-1")
    disk_cache.write("kernel-4", bytes(10_000))
    assert sorted(os.listdir(tmp_path)) == ["kernel-1", "kernel-3", "kernel-4", "notes.txt"]
