import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from tools.sweep import workers
from tools.sweep.compare import Mismatch, compare

ROOT = Path(__file__).parents[2]


def sweep(*options):
    paths = os.pathsep.join(filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-m", "tools.sweep", *map(str, options)]
    return subprocess.run(command, cwd=ROOT, env=os.environ | {"PYTHONPATH": paths}, capture_output=True, text=True)


def test_a_seeded_slice_that_resumes_where_it_stopped(tmp_path):
    results, page = tmp_path / "results.jsonl", tmp_path / "ops.md"
    earlier = {"op": "add", "dtype": "float32", "mode": "forward", "status": "ok", "detail": "from before"}
    results.write_text(json.dumps(earlier) + '\n{"op": "cut sh')
    done = sweep("--slice", 24, "-n", 3, "--checked", "--results", results, "--resume", "--page", page)
    assert done.returncode == 0, done.stdout + done.stderr
    rows = [json.loads(line) for line in results.read_text().splitlines()]
    assert rows[0] == earlier
    assert sum(row["status"] == "ok" for row in rows) > 40
    assert f"| `{next(row['op'] for row in rows[1:] if row['status'] == 'ok')}` |" in page.read_text()


def test_an_entry_under_torch_compile():
    done = sweep("complex", "-m", "compile", "-d", "float32", "-n", 3)
    assert done.returncode == 0 and "1 ok" in done.stdout, done.stdout + done.stderr


def misbehave(how):
    if how == "die":
        os._exit(7)
    time.sleep(60 if how == "hang" else 0)
    return "ok", how


@pytest.mark.skipif(sys.platform != "linux", reason="the workers must inherit this module")
def test_a_crash_or_a_hang_costs_one_case():
    jobs = [[("first",), ("die",), ("second",)], [("hang",), ("third",)]]
    found = {case[0]: status for case, status, *_ in workers.run(misbehave, jobs, 2, seconds=50, patience=3)}
    assert found == {"first": "ok", "die": "crash", "second": "ok", "hang": "crash", "third": "ok"}


@pytest.mark.parametrize(
    "got",
    [
        torch.tensor([1, 2.001]),
        torch.tensor([1, float("nan")]),
        torch.tensor([1, 2]),
        torch.tensor([[1.0, 2]]),
        torch.tensor([1.0, 0, 2])[::2],
    ],
)
def test_the_comparison_notices(got):
    want = torch.tensor([1.0, 2])
    with pytest.raises(Mismatch):
        compare(got, want, want.double, torch.float32)
