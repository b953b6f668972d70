"""Real processes. Each scenario, such as those of ranks.py, runs on all ranks of one world."""

import multiprocessing
import os
import shlex
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import combinations  # noqa: F401 (it registers its scenarios)
import pytest
import ranks
import stacks
import torch

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ranks")]


@pytest.fixture(scope="module")
def worlds(tmp_path_factory):
    """One world at a time, since they would share the cores."""
    current = {}
    multiprocessing.set_forkserver_preload(["preloaded"])

    def world(*kind):
        if kind not in current or not current[kind].is_alive():
            for other in current.values():
                other.stop()
            current.clear()
            # Before Python 3.12.8, the server of the forks does not get `sys.path`.
            with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path)):
                current[kind] = ranks.World(*kind, tmp_path_factory.mktemp("world"))
        return current[kind]

    yield world
    for other in current.values():
        other.stop()


CASES = [(size, *case) for size in (2, 4) for *case, sizes in ranks.SCENARIOS if size in sizes]
LIBRARIES = {"deepspeed": "deepspeed", "megatron": "megatron", "float8": "torchao"}


@pytest.mark.parametrize(("size", "name", "arguments"), CASES, ids=str)
@pytest.mark.parametrize("backend", ["gloo", pytest.param("nccl", marks=pytest.mark.gpu)])
def test_ranks(worlds, backend, size, name, arguments, tmp_path):
    for word, library in LIBRARIES.items():
        if word in f"{name}{arguments}".lower() and not find_spec(library):
            assert not os.environ.get("NANCHECK_REQUIRE_GPU"), f"{library} is not installed"
            pytest.skip(f"{library}, of the `test` extra, is not installed")
    if "the_trainers" in name and backend == "nccl":
        pytest.skip("it trains on the CPU")
    if "an_example" in name and backend == "nccl" and torch.cuda.device_count() < size:
        pytest.skip("the examples take a GPU for each rank")
    assert worlds(backend, size).run(name, arguments, tmp_path) == [None] * size


def test_a_rank_that_dies_in_a_replay_is_an_error_on_all_others(worlds, tmp_path):
    with pytest.raises(pytest.fail.Exception, match="SystemExit: all the others were told"):
        worlds("gloo", 4).run("stacks.a_rank_dies_in_a_replay", (), tmp_path)


def test_an_example_starts_with_the_command_in_its_docstring(monkeypatch):
    """The others share its start, and run in a world above."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    Path("examples").symlink_to(stacks.EXAMPLES.parent)
    line = (stacks.EXAMPLES / "ddp.py").read_text().split("torchrun")[1].splitlines()[0]
    command = [sys.executable, "-m", "torch.distributed.run", *shlex.split(line)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=200)
    (report,) = Path("nancheck-reports").glob("*/report.txt")
    assert result.returncode == 0 and report.read_text() in result.stderr
    assert "`0` (Block), forward, step 2, rank 1" in result.stderr
