import os
import subprocess
import sys

import pytest
import torch

import nancheck
from nancheck import _C
from nancheck._cli import main

WITHOUT_KERNELS = """
import sys
sys.modules["nancheck._C"] = None
import torch, nancheck._cli
assert nancheck.stats(torch.tensor([2.0, torch.inf])).max == 2
nancheck._cli.main(["info"])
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
