"""What a step reads, and what it is spared."""

import gc

import pytest
import torch
from loops import NAN, Fn, sgd, step, watch, where
from torch import nn

from nancheck._ops.table import Table

pytestmark = pytest.mark.usefixtures("device")


@pytest.fixture
def shapes(monkeypatch):
    """Of the tensors that probes and hooks scan."""
    found, write = [], Table.write
    monkeypatch.setattr(Table, "write", lambda t, x: found.append(tuple(x.shape)) or write(t, x))
    return found


def test_a_write_with_no_new_version_is_not_blamed_on_the_next_block():
    class Normalising(nn.Sequential):
        def forward(self, x):
            x.data.div_(x.std(0))
            return super().forward(x)

    model = Normalising(nn.Linear(4, 4), nn.Linear(4, 4))
    monitor = watch(model, replay_bytes=0)
    step(model, sgd(model), torch.zeros(8, 4))
    assert monitor.incidents[0].module in ("", None)


def test_a_write_with_no_new_version_shows_in_what_a_module_returns():
    def spoil(x):
        x.data[0, 0] = NAN
        return x

    model = nn.Sequential(Fn(lambda x: x), Fn(spoil), Fn(lambda x: x + 1))
    with watch(model, replay_bytes=0) as monitor, torch.no_grad():
        model(torch.ones(2, 4))
    assert where(monitor) == (0, "forward", "1", None)


def test_containers_share_the_records_of_their_last_child(shapes):
    model = nn.Sequential(nn.Sequential(nn.Sequential(nn.Linear(4, 5))))
    monitor = watch(model)
    step(model, sgd(model))
    assert shapes.count((8, 5)) == 2  # the output and its gradient
    assert len({v for key, v in monitor.metrics().items() if key.startswith("absmax/")}) == 1


class WithLoss(nn.Linear):
    def forward(self, x):
        logits = super().forward(x)
        self.spread = logits.var()
        return logits.square().mean(), logits


@pytest.mark.parametrize(("every", "used", "scans"), [(9, False, 1), (9, True, 2), (1, False, 2)])
def test_only_a_sweep_reads_the_gradient_of_an_unused_output(shapes, every, used, scans):
    model = WithLoss(4, 5)
    optimizer, _ = sgd(model), watch(model, every=every)
    for _ in range(2):
        shapes.clear()
        loss, logits = model(torch.randn(8, 4))
        (loss + logits.mean() if used else loss).backward()
        optimizer.step()
    assert shapes.count((8, 5)) == scans


def test_a_replay_is_believed_although_it_reads_that_gradient():
    model = nn.Sequential(nn.Linear(4, 5), Fn(lambda x: ((slope * x).square().mean().sqrt(), x)))
    optimizer, monitor = sgd(model), watch(model)
    for slope in (1.0, 0.0):  # noqa: B007
        optimizer.zero_grad()
        model(torch.randn(8, 4))[0].backward()
        optimizer.step()
    assert where(monitor) == (1, "backward", "1", "sqrt")


def test_an_output_that_reaches_the_loss_through_an_attribute_is_not_taken_for_unused():
    model = WithLoss(4, 5)
    optimizer, monitor = sgd(model), watch(model, replay_bytes=0)
    for slope in (1.0, 1.0, 1.0, 0.0):
        optimizer.zero_grad()
        loss, _ = model(torch.randn(8, 4))
        (loss + (slope * model.spread).sqrt()).backward()
        optimizer.step()
    assert "already non-finite when it came back" in str(monitor.incidents[0])


def test_an_output_that_unseen_code_used_is_not_taken_for_unused():
    model = WithLoss(4, 5)
    optimizer, monitor = sgd(model), watch(model, replay_bytes=0)
    for slope in (1.0, 0.0):
        optimizer.zero_grad()
        loss, logits = model(torch.randn(8, 4))
        with torch._C.DisableTorchFunction():
            extra = (slope * logits.abs()).sqrt().mean()
        (loss + extra).backward()
        optimizer.step()
    assert where(monitor) == (1, None, None, None)
    assert "already non-finite when it came back" in str(monitor.incidents[0])


def test_a_step_leaves_nothing_to_the_garbage_collector():
    model = nn.Linear(4, 1)
    optimizer, _ = sgd(model), watch(model)
    step(model, optimizer)  # torch's first step leaves some of its own
    gc.collect()
    gc.disable()
    try:
        for _ in range(3):
            step(model, optimizer)
        assert gc.collect() == 0
    finally:
        gc.enable()
