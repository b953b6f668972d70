"""Every case of the accuracy benchmark."""

import runpy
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
