"""An engine that steps in its own way is guarded through the seam alone."""

import copy

import pytest
import torch
from loops import NAN, Net, sgd, watch, where

import nancheck
from nancheck._hooks import updates
from nancheck._step.adapter import Adapter, LossScale


class Engine(Adapter):
    """It moves each gradient to a buffer of its own, and has its own loss scale."""

    def __init__(self, model):
        self.model, self.optimizer, self.scale = model, sgd(model), torch.tensor(1024.0)
        self.buffers = {p: torch.zeros_like(p) for p in model.parameters()}

    def gradients(self):
        return list(self.buffers), list(self.buffers.values())

    def loss_scale(self):
        return LossScale(self.scale, overflow=None)

    def drop(self):
        """`train` asks."""

    def state(self):
        return [self.scale]

    def train(self, batch, overflow=False):
        (self.model(batch).square().mean() * self.scale).backward()
        for parameter, buffer in self.buffers.items():
            buffer.copy_(parameter.grad + (torch.inf if overflow else 0))
            parameter.grad = None
        update = updates.begin(self)
        updates.judge(update)
        if overflow:
            self.scale /= 2
        elif not update.dropped:
            for parameter, buffer in self.buffers.items():
                parameter.data -= 0.01 * buffer / self.scale
        updates.end(update)


@pytest.mark.parametrize("policy", ["skip", "raise"])
def test_its_bad_step_is_named_and_held_back(policy):
    engine = Engine(model := Net())
    monitor = watch(model, on_incident=policy)
    engine.train(torch.randn(8, 4))
    before, model.blocks[1].trap.armed = copy.deepcopy(model.state_dict()), True
    try:
        engine.train(torch.randn(8, 4))
    except nancheck.NonFiniteError:
        assert policy == "raise"
    assert where(monitor) == (1, "forward", "blocks.1.trap", "log")
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_its_own_gradients_and_scale_are_measured_and_an_overflow_is_no_incident():
    engine = Engine(model := Net())
    monitor = watch(model, on_incident="raise")
    engine.train(torch.randn(8, 4), overflow=True)
    engine.train(torch.randn(8, 4))
    norm = torch.cat([buffer.flatten() for buffer in engine.buffers.values()]).norm() / 512
    metrics = monitor.metrics()
    assert (metrics["loss_scale"], metrics["skipped_steps"], monitor.incidents) == (512, 1, [])
    assert metrics["grad_2.0_norm_total"] == pytest.approx(norm.item(), rel=1e-4)


def test_its_state_is_rolled_back():
    engine = Engine(model := Net())
    monitor = watch(model, on_incident="rollback")
    engine.train(torch.randn(8, 4))
    engine.train(torch.randn(8, 4), overflow=True)
    model.head.bias.data[0] = NAN
    engine.train(torch.randn(8, 4))
    assert "rolled back to before step 0" in str(monitor.incidents[0])
    assert engine.scale == 1024 and model.head.bias.isfinite().all()
