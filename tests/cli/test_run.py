import importlib.util
import json
import sys
from pathlib import Path

import pytest

from programs import keel, python
from torch_keel.cli import main

SCRIPTS = Path(__file__).with_name("scripts")


def test_a_cuda_script_learns_as_on_the_cpu(tmp_path):
    arguments = SCRIPTS / "modern.py", tmp_path / "checkpoint.pt"
    ours, cpus = (
        json.loads(keel("run", *arguments).stdout),
        json.loads(python(*arguments, CUDA_VISIBLE_DEVICES="").stdout),
    )
    assert (ours["device"], ours["dtype"], cpus["device"]) == ("keel:0", "torch.float16", "cpu")
    assert ours["losses"] == pytest.approx(cpus["losses"], abs=0.01) and ours["losses"][-1] < ours["losses"][0]
    assert ours["ms"] > 0 and ours["peak"] > 0


def test_cuda_idioms(tmp_path):
    keel("run", Path(sys.executable).name, SCRIPTS / "idioms.py", tmp_path)  # by way of a command, like torchrun


def test_questions_and_libraries_kernels():
    keel("run", SCRIPTS / "questions.py")


def test_a_memory_manager_offloads_weights():
    keel("run", SCRIPTS / "offloading.py", KEEL_MEMORY_LIMIT="256M")  # a budget that other programs do not move


def test_replacements_keep_their_attributes():
    python(SCRIPTS / "attributes.py")


def test_a_program_for_the_cpu_behaves_as_without_keel():
    # The emulation may be turned on before PyTorch's tools are imported, or after they have run.
    plain, late = map(json.loads, python(SCRIPTS / "cpu_only.py", "twice").stdout.splitlines())
    early = json.loads(keel("run", SCRIPTS / "cpu_only.py").stdout)
    for case, (result, warnings) in plain.items():
        for emulated in (early, late):
            assert emulated[case][0] == result and set(emulated[case][1]) <= set(warnings), case


@pytest.mark.skipif(not importlib.util.find_spec("torchvision"), reason="needs torchvision")
def test_torchvision_with_an_optimizer():
    ours = json.loads(keel("run", SCRIPTS / "vision.py").stdout)
    cpus = json.loads(python(SCRIPTS / "vision.py", CUDA_VISIBLE_DEVICES="").stdout)
    assert (ours["device"], cpus["device"]) == ("keel:0", "cpu")
    assert ours["losses"] == pytest.approx(cpus["losses"], abs=1e-3) and ours["losses"][-1] < ours["losses"][0]


def test_arguments_traceback_and_status_are_the_programs_own(tmp_path):
    (tmp_path / "program.py").write_text(
        "import sys, traceback\n"
        "print(__name__, sys.argv, sys.path, 'torch' in sys.modules)\n"
        "traceback.print_stack(file=sys.stdout)\n"
        "sys.exit(7)\n"
    )
    for program in (["program.py"], ["--", "program.py"], ["-m", "program"]):
        arguments = [*program, "--help", "-m", "--", "a b"]
        assert (
            keel("run", *arguments, cwd=tmp_path, status=7).stdout == python(*arguments, cwd=tmp_path, status=7).stdout
        )


@pytest.mark.skipif(sys.platform != "win32", reason="only Windows has statuses of 32 bits")
def test_the_status_of_a_crash_is_kept(tmp_path):
    (tmp_path / "crash.py").write_text("import os; os._exit(0xC0000005 - 2**32)")
    keel("run", tmp_path / "crash.py", status=0xC0000005)


@pytest.mark.parametrize("arguments", [["absent.py"], ["-m", "absent"], []])
def test_a_missing_program_gets_one_line(arguments, capsys):
    assert main(["run", *arguments]) == 2
    assert capsys.readouterr().err.count("\n") == 1
