import os
import subprocess
import sys

import pytest
import torch

import nancheck
from nancheck import _C
from nancheck._cli import main

pytestmark = pytest.mark.slow

WITHOUT_KERNELS = """
import sys
sys.modules["nancheck._C"] = None
import torch, nancheck._cli
assert nancheck.stats(torch.tensor([2.0, torch.inf])).max == 2
nancheck._cli.main(["info"])
"""

WITHOUT_TRAINERS = """
import sys, nancheck, nancheck._cli
trainers = {"accelerate", "lightning", "pytorch_lightning", "transformers"}
assert not trainers & set(sys.modules)
sys.modules.update(dict.fromkeys(trainers))
for name in ("lightning", "transformers"):
    try:
        getattr(nancheck.integrations, name)
    except ImportError as error:
        print(error)
"""


def run(*arguments, **variables):
    command, environment = [sys.executable, *arguments], {**os.environ, **variables}
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=True)


def test_info(capsys):
    assert main(["info"]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    assert f"nancheck {nancheck.__version__} torch {torch.__version__}" in printed
    assert f"native kernels, {_C.instruction_set()}" in printed
    assert "from torch's pool" in printed


@pytest.mark.parametrize(
    ("choice", "said"),
    [
        (list(_C.instruction_sets())[-1], f"native kernels, {list(_C.instruction_sets())[-1]}"),
        ("torch", "not in use because NANCHECK_CPU=torch is set"),
        ("mmx", "the instruction set must be one of"),
    ],
)
def test_the_switch(choice, said):
    result = run("-m", "nancheck", "info", NANCHECK_CPU=choice)
    assert said in result.stdout + result.stderr


def test_without_the_kernels_it_works_and_says_why():
    result = run("-c", WITHOUT_KERNELS)
    assert "not in use because they did not load" in result.stdout
    assert result.stderr.count("nancheck uses plain torch, which") == 1


def test_an_unknown_command_is_refused(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["fix"])
    assert "info" in capsys.readouterr().err


def test_show(capsys):
    model = torch.nn.Linear(2, 1)
    with nancheck.install(model, on_incident="warn") as monitor, torch.no_grad():
        model(torch.full((1, 2), torch.nan))
    assert main(["show", "nancheck-reports"]) == 0
    assert capsys.readouterr().out == f"{monitor.incidents[0]}\n"
    assert main(["show", "absent"]) == 2
    assert len(capsys.readouterr().err.splitlines()) == 1


def test_plot_refuses_a_missing_file(capsys):
    assert main(["plot", "absent.json"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "absent.json" in line


def test_trainers_are_imported_only_when_used_and_a_missing_one_says_how_to_install_it():
    lines = run("-c", WITHOUT_TRAINERS).stdout.splitlines()
    assert ["pip install lightning" in lines[0], "pip install transformers" in lines[1]] == [
        True
    ] * 2
