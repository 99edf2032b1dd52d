"""The kernels in the manual and the examples. They run in this process, so that `--limits` applies."""

import re
import runpy

import pytest
import torch

from harness import same_as_cpu
from programs import ROOT
from torch_keel import language

PAGE = (ROOT / "docs" / "kernels.md").read_text(encoding="utf-8")
CODE = "\n".join(re.findall(r"^```python\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE))
EXAMPLES = {name: ROOT / "examples" / f"{name}.py" for name in ("rms_norm", "selective_scan", "n_body")}


def example(name):
    return runpy.run_path(str(EXAMPLES[name]))


def test_the_page_runs(tmp_path):
    (tmp_path / "page.py").write_text(CODE, encoding="utf-8")
    runpy.run_path(str(tmp_path / "page.py"))


def test_the_page_names_the_whole_language():
    assert [name for name in language.__all__ if not re.search(rf"`{name}\b", PAGE)] == []


def test_nothing_internal_is_imported():
    for code in (CODE, *(path.read_text() for path in EXAMPLES.values())):
        assert set(re.findall(r".*torch_keel.*", code)) == {"from torch_keel import language as kl"}


@pytest.mark.parametrize(("shape", "dtype"), [((2, 3, 1000), torch.float32), ((5, 37), torch.float16)])
def test_rms_norm(shape, dtype):
    ours = example("rms_norm")["rms_norm"]

    def norm(x, weight):
        return ours(x, weight) if x.is_keel else torch.nn.functional.rms_norm(x, weight.shape, weight, 1e-6)

    x, weight = (torch.randn(each, dtype=dtype, requires_grad=True) for each in (shape, shape[-1]))
    tolerance = 1e-4 if dtype is torch.float32 else 1e-2
    same_as_cpu(norm, x, weight, rtol=tolerance, atol=tolerance)


def test_selective_scan():
    module = example("selective_scan")
    operands = module["operands"](2, module["MOST_STEPS"] + 3, 3, 4, "cpu")
    got = module["selective_scan"](*(x.to("keel") for x in operands))
    torch.testing.assert_close(got.cpu(), module["loop_in_pytorch"](*operands), rtol=1e-4, atol=1e-4)


def test_n_body():
    module, stars = example("n_body"), torch.rand(150, 4)
    apart = stars[None, :, :3] - stars[:, None, :3]
    nearness = (apart.square().sum(-1) + module["SOFTENING"] ** 2).rsqrt()
    pulls = (apart * (stars[:, 3] * nearness**3)[..., None]).sum(1)
    potential = -(stars[:, 3] * stars[:, 3:] * nearness).triu(1).sum()
    got = [x.cpu() for x in module["gravity"](stars.to("keel"))]
    torch.testing.assert_close(got, [pulls, potential], rtol=1e-4, atol=1e-3)
