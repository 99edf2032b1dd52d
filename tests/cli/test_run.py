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


def test_cuda_idioms():
    keel("run", Path(sys.executable).name, SCRIPTS / "idioms.py")  # by way of a command, as for torchrun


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


@pytest.mark.parametrize("arguments", [["absent.py"], ["-m", "absent"], []])
def test_a_missing_program_gets_one_line(arguments, capsys):
    assert main(["run", *arguments]) == 2
    assert capsys.readouterr().err.count("\n") == 1
