import pytest
import torch

from programs import no_driver, python
from torch_keel.frontend import requirements

WITHOUT_A_DRIVER = """
import pytest, torch, torch_keel
assert not torch.keel.is_available() and not torch.accelerator.is_available() and torch.keel.device_count() == 0
torch.manual_seed(0)
model = torch.nn.DataParallel(torch.nn.Linear(2, 2))
model(torch.ones(1, 2)).sum().backward()
torch.optim.Adam(model.parameters()).step()
with pytest.raises(torch.keel.DeviceUnavailableError, match="(?i)install"):
    torch.ones(1).to("keel")
"""

OPENS_NOTHING = """
import sys, torch, torch_keel
assert not {"vulkan", "torch._dynamo", "psutil", "platformdirs", "torch_keel.ops.matmul"} & set(sys.modules)
assert "torch_keel.drivers.webgpu" not in sys.modules
from torch_keel.frontend import current_index
assert not current_index.install.cache_info().currsize  # it slows the CPU
torch.manual_seed(0)
assert torch.keel.is_available() and torch.keel.get_device_name() and not torch.keel.is_initialized()
torch.save({"x": torch.arange(3.0).to("keel")}, sys.argv[1])
"""

WITHOUT_KEEL = """
import sys, torch
assert torch.load(sys.argv[1], map_location="cpu")["x"].tolist() == [0, 1, 2] and "torch_keel" not in sys.modules
"""


def test_without_a_driver_the_cpu_works_and_first_use_says_why(tmp_path):
    python("-c", WITHOUT_A_DRIVER, **no_driver(tmp_path))


def test_importing_opens_nothing_and_checkpoints_open_without_keel(tmp_path):
    python("-c", OPENS_NOTHING, tmp_path / "saved.pt")
    python("-c", WITHOUT_KEEL, tmp_path / "saved.pt")


@pytest.mark.parametrize(
    "first_use",
    [
        "torch.kaiser_window(3, device='keel').cpu().allclose(torch.kaiser_window(3))",
        "torch.ops.aten.ones([2], device=torch.device('keel')).sum() == 2",
        "sum(ThreadPoolExecutor(4).map(lambda n: torch.ones(n).to('keel').sum().item(), range(4))) == 6",
    ],
)
def test_the_ops_are_loaded_by_any_first_use(first_use):
    python("-c", f"import torch, torch_keel; from concurrent.futures import ThreadPoolExecutor; assert {first_use}")


def test_an_unfit_pytorch_is_refused(monkeypatch):
    monkeypatch.setattr(torch._C, "_get_privateuse1_backend_name", lambda: "npu")
    with pytest.raises(ImportError, match="'npu' has taken it"):
        requirements.check()
    monkeypatch.delattr(torch.library, "get_kernel")
    with pytest.raises(ImportError, match="lacks torch.library.get_kernel"):
        requirements.check()
    monkeypatch.setattr(torch, "__version__", "2.9.1+cpu")
    with pytest.raises(ImportError, match="2.11 or later, and this is 2.9.1"):
        requirements.check()
