"""Generated training loops. `python -m generated SEED 1 --shrink` narrows a failure down."""

import pytest
import torch
from generated.oracle import judge
from generated.recipes import FAULTS, Recipe, draw_recipe
from generated.training import Training


@pytest.mark.slow
@pytest.mark.parametrize(
    "seed", [*range(48), 707, 947, 2815, 4201, 4307, 5400, 20393]
)  # the last seven found faults
def test_a_generated_loop_is_unchanged_or_recovers(seed):
    recipe = draw_recipe(seed)
    assert judge(recipe) is None, recipe


@pytest.mark.parametrize(
    "choices",
    [
        {},
        {"layers": ("batch norm",), "frozen_stem": True, "call": "parts", "micro_batches": 2},
        {"layers": ("large queue",), "change_step": 3},
        {"layers": ("batch norm",), "changes": ("new norm",), "change_step": 4},
        {"layers": ("batch norm",), "changes": ("double",), "change_step": 4},
        {"layers": ("large queue",), "changes": ("double",), "change_step": 4},
        {"changes": ("new norm",), "change_step": 4, "policy": "rollback"},
        {"changes": ("new norm",), "frozen_stem": True, "call": "parts"},
        {"layers": ("batch norm",), "changes": ("load",), "change_step": 4},
        {
            "layers": ("batch norm",),
            "changes": ("load",),
            "change_step": 4,
            "evaluation": "with grad",
        },
    ],
    ids=str,
)
@pytest.mark.parametrize("fault", [None, "input"])
def test_whatever_happens_while_a_verdict_lags(fault, choices):
    recipe = Recipe(optimizer="adamw fused", lag=2, fault=fault, bad_step=3, **choices)
    assert judge(recipe) is None


@pytest.mark.parametrize(
    "choices",
    [
        {"frozen_stem": True, "lag": 2},
        {"frozen_stem": True, "changes": ("new norm",), "lag": 1},
        {"frozen_stem": True, "layers": ("large queue",), "lag": 3},
        {"changes": ("freeze or unfreeze",), "micro_batches": 3, "lag": 3},
    ],
    ids=str,
)
def test_a_frozen_part_raises_once_under_a_lag(choices):
    usual = {"optimizer": "adamw fused", "call": "parts", "policy": "raise", "fault": "input"}
    assert judge(Recipe(**usual, bad_step=3, **choices)) is None


@pytest.mark.parametrize("value", ["nan", "inf"])
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.slow
def test_the_oracle_fails_a_bad_step_that_goes_ahead(fault, value):
    assert judge(Recipe(fault=fault, fault_value=value, policy="skip")) is None
    assert judge(Recipe(fault=fault, fault_value=value, policy="warn")).startswith("non-finite")


def test_the_oracle_fails_a_watcher_that_draws_a_random_number(monkeypatch):
    def draw(module, inputs):
        torch.rand(1)

    def install_and_meddle(training, install=Training.install):
        training.model.register_forward_pre_hook(draw)
        return install(training)

    monkeypatch.setattr(Training, "install", install_and_meddle)
    assert judge(Recipe()) == "watching changes: random state"


@pytest.mark.parametrize(
    "choices",
    [
        {"call": "parts", "compiler": "eager", "scaler": "torch", "fault": "loss"},
        {"layers": ("batch norm",), "evaluation": "with grad", "on_worker": "step", "lag": 2},
    ],
    ids=str,
)
@pytest.mark.slow
def test_a_step_that_is_open_on_another_thread(choices):
    usual = {"optimizer": "adamw fused", "on_worker": "forward", "fault": "input", "bad_step": 1}
    assert judge(Recipe(**usual | choices)) is None
