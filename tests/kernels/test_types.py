"""Kernels are typed, so that mypy and an editor can help their author."""

import ast
import subprocess
import sys
from pathlib import Path

import torch_keel

PACKAGE = Path(torch_keel.__file__).parent

KERNEL = """
from torch_keel import lang as k
from torch_keel.lang import Buffer, QuickDivisor, Size, maths


def kernel(x: Buffer, count: Size, width: QuickDivisor) -> None:
    row, column = divmod(k.global_id(), width)
    v, total = x[row], k.var(0.0)
    with k.when(row < count), k.loop(column) as i:
        total.value += k.where(v > 0, maths.exp(v), 1 - x[i + 1])
    x["a"] = v  # wrong
    x[0] = v + "b"  # wrong
    x[0.5] = 1  # wrong
    x[0] = x  # wrong
    x[0] = width + 1  # wrong
    x[0] = maths.exp(x)  # wrong
    x[0] = total  # wrong
    range(count)  # wrong
"""


def test_mypy_finds_a_kernels_mistakes_and_nothing_else(tmp_path):
    (tmp_path / "kernel.py").write_text(KERNEL)
    # The front end imports PyTorch, which would take mypy a minute to read.
    options = f"[mypy]\nmypy_path = {PACKAGE.parent}\n[mypy-torch_keel.frontend.*,mpmath]\nfollow_imports = skip\n"
    (tmp_path / "mypy.ini").write_text(options)
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", "kernel.py"]
    report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    found = {int(line.split(":")[1]) for line in report.splitlines() if ": error:" in line}
    assert found == {i for i, line in enumerate(KERNEL.splitlines(), 1) if line.endswith("# wrong")}, report


def test_few_parameters_are_any():
    trees = [ast.parse(path.read_text(encoding="utf-8")) for path in (PACKAGE / "kernels").rglob("*.py")]
    parameters = [node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.arg) and node.annotation]
    untyped = [node for node in parameters if ast.unparse(node.annotation) == "Any"]
    assert len(untyped) < 0.02 * len(parameters)
