"""A mistake is an error at the author's line, which says what to write instead."""

import math
import re
import runpy

import pytest
import torch

from torch_keel import language as kl

# The body of a kernel, with a mark on the line at fault, and a part of the advice.
MISTAKES = [
    ("if x[i] > 0:  # here\n    out[i] = 1", "kl.when"),
    ("out[i] = max(x[i], 0)  # here", "kl.maximum"),
    ("out[i] = x[i] > 0 and x[i] < 1  # here", "`&`"),
    ("out[i] = x[i] > 0 & x[i] < 1  # here", "Bracket"),
    ("for j in range(x.shape[0]):  # here\n    out[j] = 0", "kl.range"),
    ("out[i] = math.exp(x[i])  # here", "kl.exp"),
    ("out[i] = torch.exp(x[i])  # here", "kl.exp"),
    ("out[i] = x[i] * torch.ones(())  # here", "as an argument"),
    ("out[i] = x[i].exp()  # here", "kl.exp"),
    ("out[i] = x.sum()  # here", "x[i]"),
    ("out[i] = x * 2  # here", "x[i]"),
    ("out[i] = len(x)  # here", "shape[0]"),
    ("out[i] = x[i, 0]  # here", "`x[i]`"),
    ("out[i] = x[1:]  # here", "`x[i]`"),
    ("out[i] = x[i / 2]  # here", ".to(torch.int32)"),
    ("out[i] = x[i] * 1j  # here", ".real"),
    ("out[i] = x[i] + kl.position()  # here", "(i,) = kl.position()"),
    ("total = 0.0\nfor j in kl.range(3):  # here\n    total += x[j]\nout[i] = total", "kl.var"),
    ("sign = 1\nwith kl.when(x[i] < 0):  # here\n    sign = -1\nout[i] = sign", "kl.var"),
    ("held = [x[0]]\nfor j in kl.range(3):  # here\n    held[0] += x[j]\nout[i] = 0", "kl.var"),
    ("with kl.when(i > 0):\n    y = x[i]\nout[i] = y  # here", "kl.var"),
    ("v = kl.var(0.0)\nv += x[i]  # here", ".value"),
    ("v = kl.var(0)\nv.value += x[i]  # here", "kl.var(0, torch.float32)"),
    ("with kl.when(i > 2):\n    return  # here\nout[i] = 1", "kl.when(~condition)"),
    ("for j in kl.range(3):  # here\n    out[j] = 1\n    break", "kl.break_if"),
    ("for n, j in enumerate(kl.range(3)):  # here\n    out[j] = n", "plain `for`"),
    ("for n, j in zip([5, 6], kl.group_range(2)):  # here\n    out[j] = n", "plain `for`"),
    ("out[i] = sum(x[j] for j in kl.range(3))  # here", "plain `for`"),
    ("seen = []\nfor j in kl.range(3):  # here\n    seen.append(1)\nout[i] = len(seen)", "`len(seen)`"),
    ("out[i] = i in {1, 2}  # here", "(i == 1) | (i == 2)"),
    ("kl.break_if(i > 0)  # here", "kl.range"),
    ("with kl.otherwise():  # here\n    out[i] = 1", "straight after"),
    ("with kl.when(kl.local_id() > 0):\n    kl.barrier()  # here", "Move it out"),
    ("for j in kl.range(3):\n    kl.barrier()\n    kl.break_if(x[kl.local_id()] > 0)  # here", "kl.group_min"),
    ("for j in kl.range(3):\n    kl.break_if(x[kl.local_id()] > 0)\n    kl.barrier()  # here", "Move it out"),
    ("held = kl.shared(x.shape[0])  # here", "keyword-only"),
    ("held = kl.shared(10**6)  # here", "smaller arrays"),
    ("out.atomic_max(i, 1.0)  # here", "int32"),
]


@pytest.mark.parametrize(("body", "advice"), MISTAKES, ids=lambda text: text[:24])
def test_a_mistake_in_a_kernel(body, advice, tmp_path):
    lines = ["def wrong(out, x):", "    (i,) = kl.position()", *(f"    {line}" for line in body.splitlines())]
    (file := tmp_path / "author.py").write_text("\n".join(lines))
    function = runpy.run_path(str(file), {"kl": kl, "math": math, "torch": torch})["wrong"]
    with pytest.raises(kl.KernelError) as caught:
        torch.keel.kernel(function, group_size=32)(*torch.ones(2, 32, device="keel"), grid=1)
    number = next(number for number, line in enumerate(lines, 1) if "# here" in line)
    assert re.match(rf".*author.py:{number}: .*{re.escape(advice)}", str(caught.value))


def test_a_kernel_must_store_and_not_return():
    x = torch.ones(1, device="keel")
    with pytest.raises(kl.KernelError, match="returns nothing"):
        torch.keel.kernel(lambda x: x[0])(x, grid=1)
    with pytest.raises(kl.KernelError, match="stores nothing"):
        torch.keel.kernel(lambda x: None)(x, grid=1)


def test_what_needs_a_workgroup_or_a_kernel_says_so():
    x = torch.ones(1, device="keel")
    with pytest.raises(kl.KernelError, match="group_size=128"):
        torch.keel.kernel(lambda x: kl.group_sum(x[0]))(x, grid=1)
    with pytest.raises(kl.KernelError, match="torch.arange"):
        torch.keel.elementwise(lambda x: kl.position())(x)
    with pytest.raises(kl.KernelError, match="only inside"):
        kl.exp(1.0)
