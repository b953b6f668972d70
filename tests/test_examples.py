"""The examples run as a user would run them, on real models."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]


def run(name):
    script = ROOT / "examples" / name
    return subprocess.run([sys.executable, script], capture_output=True, text=True)


def saved_report():
    (path,) = Path("nancheck-reports").glob("*/report.txt")
    return path.read_text()


def test_the_quickstart_prints_the_readmes_report():
    result = run("quickstart.py")
    assert result.returncode == 0
    assert result.stdout == saved_report()
    assert result.stdout.replace(f"{ROOT}/", "") in (ROOT / "README.md").read_text()


def test_flan_t5_fails_is_audited_and_fine_tunes():
    result = run("flan_t5_float16.py")
    assert result.returncode == 0, result.stderr
    report = saved_report()
    assert report in result.stdout
    assert "overflow in `encoder.block.6.layer.1.DenseReluDense.wo` (Linear), forward" in report
    assert "hidden_states = self.wo(hidden_states)" in report
    assert "`mm` took" in report
    layers = [f"encoder.block.{block}.layer.1.DenseReluDense.wo" for block in (6, 7)]
    assert result.stdout.count(f"help: call `nancheck.keep_float32(model, {layers})`") == 2
    float32, *losses = map(float, re.findall(r": loss (\S+)", result.stdout))
    assert losses[0] == pytest.approx(float32, rel=0.01)
    assert losses[0] > losses[1] > losses[2]


def test_unstable_resnet():
    result = run("unstable_resnet.py")
    assert "NonFiniteError" in result.stderr, result.stderr
    report = saved_report()
    assert "float16 overflow in `layer2.1.relu` (UnstableReLU, second call), forward" in report
    assert "grown = torch.exp(x * self.scale)" in report
    assert "`exp` took" in report
    assert "20 buffers (restored)" in report
