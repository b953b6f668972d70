"""Setting a CUDA generator's state makes cuDNN's RNNs reseed their dropout, so nothing sets it.

These run on the CPU, where cuDNN is only said to take the weights.
"""

import pytest
import torch
import torch.nn.functional as F
from loops import INF, Trap, sgd, step, watch
from torch import nn

import nancheck
from nancheck._capture.context import RandomState
from nancheck.integrations._underflow_overflow import DebugUnderflowOverflow


class Recurrent(nn.Module):
    def __init__(self, dropout=0.5):
        super().__init__()
        self.rnn, self.trap = nn.GRU(4, 4, 2, dropout=dropout), Trap()

    def forward(self, x):
        return self.trap(self.rnn(x)[0])


@pytest.fixture
def restored(monkeypatch):
    calls, restore = [], RandomState.restore
    monkeypatch.setattr(torch.backends.cudnn, "is_acceptable", lambda tensor: True)
    monkeypatch.setattr(RandomState, "restore", lambda self: calls.append(restore(self)))
    return calls


def failing_call(model):
    model.trap.armed = True
    with torch.no_grad():
        model.eval()(torch.ones(2, 4))


def test_a_step_is_not_replayed(restored):
    model = Recurrent()
    monitor, model.trap.armed = watch(model), True
    step(model, sgd(model))
    (incident,) = monitor.incidents
    assert (incident.module, incident.op, restored) == ("trap", None, [])
    assert "would reseed the dropout of a cuDNN RNN" in str(incident)


def test_nor_is_validation_between_steps(restored):
    model = Recurrent()
    monitor, optimizer = watch(model), sgd(model)
    step(model, optimizer)
    optimizer.zero_grad()
    failing_call(model)
    assert (len(monitor.incidents), restored) == (1, [])


def test_nor_is_another_model_that_shares_the_generator(restored):
    model, other = Recurrent(), Recurrent(dropout=0.0)
    with watch(model), watch(other) as monitor:
        failing_call(other)
    assert (len(monitor.incidents), restored) == (1, [])


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_an_rnn_that_draws_nothing_is_replayed(restored, dropout):
    model = Recurrent(dropout)
    with watch(model) as monitor:
        if not dropout:
            step(model, sgd(model))
        failing_call(model)
    assert [incident.op for incident in monitor.incidents] == ["log"]


def test_an_audit_is_refused(restored):
    model = Recurrent()
    with pytest.raises(ValueError, match=r"nancheck\.audit: .* cuDNN RNN"):
        nancheck.audit(model, lambda: model(torch.ones(2, 4)))
    assert not restored


def test_the_underflow_debugger_stops_without_repeating_the_call(restored):
    model = Recurrent()
    DebugUnderflowOverflow(model)
    with pytest.raises(ValueError, match="could not be repeated"):
        failing_call(model)
    assert not restored


def test_anomaly_detection_draws_nothing_twice(restored):
    model = Recurrent()
    with nancheck.detect_anomaly():
        x = model(torch.ones(2, 4))
        F.rrelu(x.masked_fill(x < x.mean(), -INF), training=True).exp()
    assert not restored
