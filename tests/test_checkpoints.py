"""Taking a state_dict of damaged state warns."""

import copy
import io
from unittest import mock

import pytest
import torch
from loops import INF, NAN, Net, step, watch
from torch import nn

from nancheck._hooks import checkpoints

pytestmark = pytest.mark.usefixtures("device")


def trained(steps=2, **options):
    model = Net()
    optimizer = torch.optim.Adam(model.parameters())
    monitor = watch(model, optimizer, **options)
    for _ in range(steps):
        step(model, optimizer)
    return model, optimizer, monitor


def said(monitor):
    return [text for text in monitor.warnings if "state_dict" in text]


@pytest.mark.parametrize("outside", [True, False])
@pytest.mark.parametrize("value", [NAN, INF, -INF])
@pytest.mark.parametrize("where", ["weight", "buffer", "moment"])
def test_it_names_the_tensor(where, value, outside, caplog):
    model, optimizer, monitor = trained(outside=outside)
    assert model.state_dict() and optimizer.state_dict() and not said(monitor)
    tensor, name = {
        "weight": (model.head.weight, "`head.weight`"),
        "buffer": (model.blocks[1].norm.running_var, "`blocks.1.norm.running_var`"),
        "moment": (optimizer.state[model.head.weight]["exp_avg"], "`exp_avg` for `head.weight`"),
    }[where]
    tensor.data.view(-1)[0] = value
    for _ in range(2):
        model.state_dict(), optimizer.state_dict()
    (warning,) = said(monitor)
    assert f"1 of the 4 values of {name}" in warning
    assert warning in caplog.messages


def test_parts_and_wrappers_are_checked_for_what_they_hold():
    model, _, monitor = trained()
    model.head.weight.data[0, 0] = NAN
    model.blocks.state_dict(), copy.deepcopy(model).state_dict()
    assert not said(monitor)
    model.head.state_dict(), nn.ModuleDict({"net": model}).state_dict(prefix="a.")
    assert ["`head.weight`" in text for text in said(monitor)] == [True, True]


@pytest.mark.parametrize("steps", [0, 2])
def test_masks_observers_and_what_is_not_saved_are_no_damage(steps):
    model = Net()
    model.register_buffer("mask", torch.full((3, 3), -INF).triu(1))
    model.observer = torch.ao.quantization.MinMaxObserver()
    model.register_buffer("scratch", torch.zeros(1), persistent=False)
    optimizer, monitor = torch.optim.Adam(model.parameters()), watch(model)
    for _ in range(steps):
        step(model, optimizer)
    model.scratch[0] = NAN
    model.state_dict()
    assert not said(monitor)


@pytest.mark.parametrize("calls", [1, 3])
def test_a_call_at_every_step_pays_once_per_every(calls):
    model, optimizer, _ = trained(steps=0, every=20)
    with mock.patch.object(checkpoints, "find_damage", wraps=checkpoints.find_damage) as scans:
        for index in range(103):
            if index == 3:
                scans.reset_mock()
            step(model, optimizer)
            for _ in range(calls):
                model.state_dict()
    assert scans.call_count == 5


@pytest.mark.parametrize("trigger", ["torch.save", "incident"])
def test_such_a_loop_is_still_warned_when_it_matters(trigger):
    model, optimizer, monitor = trained(steps=0)
    for _ in range(10):
        step(model, optimizer)
        model.state_dict()
    model.head.weight.data[0, 0] = NAN
    if trigger == "incident":
        step(model, optimizer)
    saved = model.state_dict()
    if trigger == "torch.save":
        torch.save(saved, io.BytesIO())
    assert len(said(monitor)) == 1
