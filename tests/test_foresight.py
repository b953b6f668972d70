"""The benchmark of the warnings, at a length that suits every commit."""

import importlib
import logging
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


@pytest.fixture
def foresight(monkeypatch, capsys, caplog):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks/accuracy")
    caplog.set_level(logging.WARNING, "nancheck")  # so that the script's own level is undone
    monkeypatch.setattr("torch.set_num_threads", lambda count: None)
    script = importlib.import_module("foresight")

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["foresight.py", *arguments])
        status = script.main()
        return status, [
            line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()
        ]

    return run, script.runs


def test_a_diverging_run_is_warned_of_long_before_it_fails(foresight):
    _, table = foresight[0]("critic_without_a_bound", "--seeds", "1")
    assert table[2][3] == "1 of 1"
    said, true = map(int, table[2][5].split(" / "))
    assert true > 100
    assert true / 2 < said < true * 2


def test_healthy_runs_begin_quietly(foresight):
    run, runs = foresight
    status, table = run(*runs.HEALTHY, "--seeds", "1", "--steps", "20")
    assert (status, [row[3] for row in table[2:-2]]) == (0, ["0"] * len(runs.HEALTHY))


def test_a_warning_on_a_healthy_run_fails_the_benchmark(foresight, monkeypatch):
    run, runs = foresight

    def jolted():
        model = runs.mlp(8, 1)
        task, weights = runs.regression(model), iter([1] * 15 + [1000])
        return runs.trainer(model, runs.adam(model, 0), lambda: task() * next(weights), dtype=None)

    monkeypatch.setitem(runs.HEALTHY, "jolted", (jolted, False))
    status, table = run("jolted", "--seeds", "1", "--steps", "16")
    assert (status, table[2]) == (1, ["jolted", "no", "16", "1"])
