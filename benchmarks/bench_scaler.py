"""Unscaling and clipping GPT-2's gradients, against torch's."""

import gpt2
import pytest
import torch

import nancheck


@pytest.fixture(scope="module")
def parameters():
    found = list(gpt2.build().parameters())
    for parameter in found:
        parameter.grad = torch.randn_like(parameter)
    return found


def test_unscale(race, parameters):
    """Each call undoes the one before, so the values stay in range."""
    grads, found_inf, factor = [p.grad for p in parameters], torch.zeros(()), torch.tensor(0.5)
    before = grads[0].clone()
    sides = {
        "nancheck": lambda: nancheck.unscale_(grads, found_inf, factor.reciprocal_()),
        "torch": lambda: torch._amp_foreach_non_finite_check_and_unscale_(
            grads, found_inf, factor.reciprocal_()
        ),
    }
    assert sides["nancheck"]()[0, 2] == 2 * before.abs().max()
    sides["torch"]()
    assert torch.equal(grads[0], before)
    race.run(sides, rounds=61)
    race.ratio("nancheck", "torch", at_most=1.1)


def test_unscale_and_clip(race, parameters):
    optimizer, scales, max_norm = torch.optim.SGD(parameters), [2.0, 0.5], 1e9

    def fresh(kind):
        scales.reverse()
        scaler = kind("cpu", scales[0])
        scaler.scale(torch.ones(()))
        return scaler

    def in_two_calls():
        fresh(torch.amp.GradScaler).unscale_(optimizer)
        return torch.nn.utils.clip_grad_norm_(parameters, max_norm)

    sides = {
        "nancheck": lambda: fresh(nancheck.GradScaler).unscale_(optimizer, max_norm=max_norm),
        "torch": in_two_calls,
    }
    exact = sum(p.grad.double().square().sum() for p in parameters).sqrt().item()
    assert sides["nancheck"]() == pytest.approx(2 * exact, rel=1e-4)
    assert sides["torch"]() == pytest.approx(exact, rel=1e-2)  # it sums in float32
    race.run(sides, rounds=61)
    race.ratio("torch", "nancheck", at_least=2)
