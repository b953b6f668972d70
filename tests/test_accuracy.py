"""Every case of the accuracy benchmark."""

import runpy
import subprocess
import sys
from argparse import Namespace
from pathlib import Path

import pytest

ACCURACY = Path(__file__).parents[1] / "benchmarks/accuracy"
CASES = sorted((ACCURACY / "cases").glob("*.py"))
scorer = runpy.run_path(str(ACCURACY / "score.py"))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("stock_scaler", "every"), [(False, None), (True, None), (False, 1)])
@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_case(path, stock_scaler, every):
    options = Namespace(stock_scaler=stock_scaler, every=every, fields=scorer["FIELDS"])
    assert scorer["judge"](path, runpy.run_path(str(path)), options) == []


def test_planted_faults():
    verdicts, details = runpy.run_path(str(ACCURACY / "inject.py"))["run"](300)
    assert verdicts["exact"] >= 297, "\n".join(details)
    assert set(verdicts) <= {"exact", "partial", "harmless"}, "\n".join(details)


def test_the_comparison_credits_each_peer_with_what_it_can_find():
    names = "where_untaken_pow_branch", "fp16_conv_poisons_batchnorm", "healthy_masked_logits"
    paths = [ACCURACY / "cases" / f"{name}.py" for name in names]
    table = subprocess.check_output([sys.executable, ACCURACY / "compare.py", *paths], text=True)
    assert table.splitlines()[2:] == [
        "| nancheck | 2 of 2 | 1 of 1 |",
        "| detect_anomaly | 1 of 2 | 1 of 1 |",
        "| DebugUnderflowOverflow | 1 of 2 | 0 of 1 |",
    ]
