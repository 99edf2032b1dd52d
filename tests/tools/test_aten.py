import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the sweep forks")


def sweep(*options, first=""):
    paths = os.pathsep.join(filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")]))
    program = f"import sys\nfrom tools.aten.__main__ import main\n{first}\nsys.exit(main())"
    command = [sys.executable, "-c", program, *map(str, options)]
    return subprocess.run(command, cwd=ROOT, env=os.environ | {"PYTHONPATH": paths}, capture_output=True, text=True)


def test_a_seeded_slice_has_no_crash(tmp_path):
    done = sweep("--slice", 40, "--results", results := tmp_path / "results.jsonl")
    assert done.returncode == 0, done.stdout + done.stderr
    assert sum(json.loads(line)["calls"] for line in results.read_text().splitlines()) > 400


def test_an_op_that_reads_a_keel_pointer_is_found():
    planted = (
        "import ctypes, torch; library = torch.library.Library('aten', 'IMPL');"
        "library.impl('positive', lambda x: ctypes.string_at(x.data_ptr(), 1), 'AutogradPrivateUse1')"
    )
    done = sweep("positive", "-m", "plain", first=planted)
    assert done.returncode == 1 and "aten::positive [plain] crash" in done.stdout, done.stdout + done.stderr


def test_a_cpu_kernel_that_ignores_an_expanded_outputs_strides_has_room():
    done = sweep("avg_pool3d_backward.grad_input", "-m", "overlap")
    assert done.returncode == 0, done.stdout + done.stderr
