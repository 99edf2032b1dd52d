import dataclasses
import json
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from programs import environment, keel, no_driver
from torch_keel.cli import children, demo, doctor, main, self_test
from torch_keel.cli.workloads import models
from torch_keel.cli.workloads.catalogue import WORKLOADS, Setup
from torch_keel.runtime import devices


@pytest.mark.parametrize(
    "arguments",
    [[], ["sail"], ["run", "--fast"], ["demo", "--size", "8"], ["bench", "--only", "x"], ["bench", "--devices", "x"]],
)
def test_a_bad_flag_gets_one_line(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert capsys.readouterr().err.count("\n") == 1


def test_demo(monkeypatch, capsys):
    layers = [nn.Conv2d(1, 4, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, models.DARKNET_OUTPUTS)]
    monkeypatch.setattr(demo, "darknet19", lambda: nn.Sequential(*layers))
    assert main(["demo", "--size", "32", "--steps", "3"]) == 0
    output = capsys.readouterr().out
    assert torch.keel.get_device_name() in output and "after 3 steps" in output and "agrees" in output


def test_bench(capsys, tmp_path, monkeypatch):
    (tmp_path / "workloads.py").write_text("raise SystemExit('a module of the user')")
    monkeypatch.setenv("PYTHONPATH", environment()["PYTHONPATH"])
    monkeypatch.chdir(tmp_path)
    assert main(["bench", "--only", "add_256mb", "--devices", "keel", "--size", "small", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["results"]["add_256mb"]["keel"]["ms"] > 0


@pytest.mark.parametrize("name", [name for name in WORKLOADS if not name.endswith("half")])
def test_workloads_are_plain_pytorch(name):
    assert WORKLOADS[name](Setup("cpu", "small"))().isfinite().all()


def test_models_have_their_published_sizes():
    with torch.device("meta"):
        built = [models.resnet50(), models.Gpt2(50257, 1024, 768, 12, 12)]
    assert [sum(p.numel() for p in model.parameters()) for model in built] == [25_557_032, 124_439_808]


def test_a_child_that_crashes_or_hangs_costs_one_job():
    child = (
        "import sys, time\n"
        "for name in sys.argv[1:]:\n"
        "    if name == 'crash': sys.exit('it broke')\n"
        "    time.sleep(600 * (name == 'hang'))\n"
        "    print('{}', flush=True)\n"
    )
    results = list(children.results([sys.executable, "-S", "-c", child], ["a", "crash", "b", "hang", "c"], 2))
    errors = [None, "the process ended with status 1. it broke", None, "no result in 2 s", None]
    assert [result.get("error") for result in results] == errors


def test_doctor_reports_nothing_personal(monkeypatch, capsys):
    monkeypatch.setenv("PYTHONPATH", environment()["PYTHONPATH"])
    monkeypatch.setattr(doctor, "TESTS", {"copies": None, str(Path.home() / "absent"): None})
    assert main(["doctor", "--json"]) == 1
    output = capsys.readouterr().out
    tests = json.loads(output)["devices"][0]["tests"]
    assert [result[:8] for result in tests.values()] == ["ok", "ok", "KeyError"]
    assert str(Path.home()) not in list(tests.values())[2] and devices.adapters()[0].uuid not in output


def test_the_self_test_sees_a_wrong_answer(monkeypatch):
    monkeypatch.setitem(self_test.TESTS, "wrong", lambda x: x * (1.01 if x.is_keel else 1))
    with pytest.raises(AssertionError, match="not close"):
        self_test.check("wrong", "keel")


def test_doctor_says_why_a_device_is_passed_over():
    gpu = dataclasses.replace(devices.adapters()[0], kind="discrete")
    assert "lacks Vulkan 1.2" in doctor.why_passed_over(dataclasses.replace(gpu, missing=("Vulkan 1.2",)), [])
    assert "second driver" in doctor.why_passed_over(gpu, [gpu])
    assert "software" in doctor.why_passed_over(dataclasses.replace(gpu, kind="software"), [gpu])


def test_doctor_without_a_driver_gives_the_remedy(tmp_path):
    assert "install" in keel("doctor", status=1, **no_driver(tmp_path)).stdout.lower()
