import os

# A fault inside nancheck costs users a warning. Here it must fail the test.
os.environ["NANCHECK_STRICT"] = "1"

import hypothesis
import pytest
import torch

from nancheck import _C
from nancheck._ops import native

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=[*_C.instruction_sets(), "torch"])
def backend(request, monkeypatch):
    """Forces each instruction set in turn, then the plain-torch path."""
    before = _C.instruction_set()
    if request.param == "torch":
        monkeypatch.setattr(native, "missing", "a test says so")
    elif reason := _C.instruction_sets()[request.param]:
        pytest.skip(reason)
    else:
        _C.select_instruction_set(request.param)
    yield request.param
    _C.select_instruction_set(before)
