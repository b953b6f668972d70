"""Whole training steps, watched and unwatched. A second unwatched side shows the noise.

The sides share their parameters and optimizer state, so that no side gets luckier memory. The
unwatched ones still pass through the process-wide wrappers.
"""

import copy

import gpt2
import pytest
import torch
from torch import nn

import nancheck


def steps(model, loss_of, prepare=lambda model: model, **options):
    """Returns the monitor, and one step function for each side."""
    shared = {id(parameter): parameter for parameter in model.parameters()}
    state, sides, monitor = {}, {}, None
    for name in ("unwatched", "control", "watched"):
        twin = copy.deepcopy(model, dict(shared))
        optimizer = torch.optim.AdamW(twin.parameters(), lr=0.0, fused=True)
        optimizer.state = state.setdefault("shared", optimizer.state)
        if name == "watched":
            monitor = nancheck.install(twin, optimizer, directory=None, **options)

        def step(runnable=prepare(twin), optimizer=optimizer):  # noqa: B008
            loss = loss_of(runnable)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.item()

        sides[name] = step
    losses = [step() for step in sides.values()]
    assert losses == pytest.approx([losses[0]] * 3, rel=1e-3)
    return monitor, sides


def compare(race, monitor, sides, at_most=0, **options):
    with monitor:
        race.run(sides, **options)
    assert not monitor.incidents
    assert not monitor.warnings
    race.microseconds("unwatched")
    race.ratio("watched", "unwatched", at_most=at_most)
    race.ratio("control", "unwatched")


def language_model_loss():
    tokens = torch.randint(50257, (4, 256))

    def loss_of(model):
        with torch.autocast("cpu", torch.bfloat16):
            return model(tokens, labels=tokens).loss

    return loss_of


def test_gpt2(race):
    compare(race, *steps(gpt2.build(), language_model_loss()), rounds=21)


def test_gpt2_compiled(race):
    compiled = steps(
        gpt2.build(), language_model_loss(), lambda m: torch.compile(m, fullgraph=True)
    )
    compare(race, *compiled, at_most=1.02, rounds=41)


def test_100_tiny_layers(race):
    model, batch = nn.Sequential(*(nn.Linear(8, 8) for _ in range(100))), torch.randn(4, 8)
    compare(race, *steps(model, lambda m: m(batch).square().mean()), rounds=21, calls=100)
