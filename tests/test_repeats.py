"""A replay that comes out clean is a finding, but only if it was faithful."""

import random
import socket

import numpy as np
import pytest
import torch
from loops import NAN, Flips, Fn, Net, sgd, step, watch
from torch import nn

from nancheck._incident import Incident
from nancheck._recovery.devices import Devices

pytestmark = pytest.mark.usefixtures("device")


def train(model, before_step, steps=3, **options):
    optimizer, monitor = sgd(model), watch(model, **{"on_incident": "skip", **options})
    for number in range(steps):
        before_step(number)
        step(model, optimizer)
    return monitor


def test_a_fault_of_the_code_repeats():
    model = Net()
    (incident,) = train(model, lambda n: setattr(model.blocks[1].trap, "armed", n == 1)).incidents
    assert (incident.repeats, incident.host) == (True, socket.gethostname())
    assert incident.device == str(torch.ones(1).device)


@pytest.mark.parametrize("backward", [False, True])
def test_a_flipped_bit_does_not(backward):
    model = Net()
    device = Flips(model.blocks[1].linear, backward)
    monitor = train(model, lambda number: number == 1 and device.to_nan())
    (incident,) = monitor.incidents
    assert (incident.repeats, incident.module, incident.op) == (False, "blocks.1", None)
    assert incident.device == str(torch.ones(1).device)
    assert "a replay with the same inputs and random state came out clean" in str(incident)
    assert (monitor.warnings, "hardware" in str(incident)) == ([], False)


def test_a_fault_repeats_though_code_out_of_sight_has_spread_it():
    model = nn.Sequential(nn.Linear(4, 4), Fn(lambda x: x + (x * 0).sqrt()), nn.Linear(4, 1))
    optimizer = sgd(model)
    with watch(model, optimizer, outside=False, on_incident="skip") as monitor:
        model(torch.randn(8, 4)).mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    assert [(i.repeats, i.module, i.op) for i in monitor.incidents] == [(True, "1", "sqrt")]


def test_a_replay_that_spoils_other_gradients_is_not_called_clean():
    model = nn.Sequential(nn.Linear(4, 4), Fn(lambda x: x + (x * 0).sqrt()), nn.Linear(4, 1))
    optimizer = sgd(model)
    with watch(model, optimizer, outside=False, on_incident="skip") as monitor:
        model(torch.randn(8, 4)).mean().backward()
        model[0].zero_grad(set_to_none=False)
        model[2].bias.grad.fill_(NAN)
        optimizer.step()
    assert [(i.repeats, i.op) for i in monitor.incidents] == [(None, None)]


def test_with_no_replay_it_is_not_known():
    model = Net()
    device = Flips(model.blocks[1].linear)
    monitor = train(model, lambda number: number == 1 and device.to_nan(), replay_bytes=0)
    assert [incident.repeats for incident in monitor.incidents] == [None]


def test_nor_is_it_after_a_replay_with_other_random_numbers():
    unseen = random.Random(0)
    model = nn.Sequential(nn.Linear(4, 4), Fn(lambda x: x * (1 + unseen.random() / 9)), nn.Tanh())
    device = Flips(model[2])
    monitor = train(model, lambda number: number == 1 and device.to_nan())
    assert [incident.repeats for incident in monitor.incidents] == [None]


def draw(source):
    if isinstance(source, torch.Generator):
        return torch.rand((), generator=source, device="cpu").item()
    return source.random()


SOURCES = [random.Random, np.random.default_rng, np.random.RandomState]


@pytest.mark.parametrize("is_held", [False, True])
@pytest.mark.parametrize("factor", [NAN, 1e4])
@pytest.mark.parametrize("generator", [*SOURCES, lambda seed: torch.Generator().manual_seed(seed)])
def test_nor_where_such_numbers_caused_it(generator, factor, is_held):
    source = generator(0)
    eleventh = [draw(source) for _ in range(11)][-1]
    layer = Fn(lambda x: x * (factor if draw(layer.source or source) == eleventh else 1))
    source = generator(0)
    layer.source = source if is_held else None
    model = nn.Sequential(nn.Linear(4, 4), layer, nn.Linear(4, 1))
    monitor = train(model, lambda number: None, 11, on_spike="skip")
    is_rewound = is_held and isinstance(source, torch.Generator)
    assert [(i.step, i.repeats) for i in monitor.incidents] == [(10, is_rewound or None)]


@pytest.mark.slow
@pytest.mark.parametrize("whole", [False, True])
def test_nor_for_compiled_code(whole):
    model = Net()
    device = Flips(model.head)
    (model if whole else model.blocks[0]).compile(backend="eager")
    monitor = train(model, lambda number: number == 1 and device.to_nan())
    assert [incident.repeats for incident in monitor.incidents] == [None]


def test_memory_that_was_never_written_is_told_apart():
    leftovers = []

    def with_padding(x):
        padded = torch.empty(8, 5)
        if not torch.isnan(padded).all():  # what an allocator hands out is up to chance
            padded.fill_(leftovers.pop() if leftovers else 0.0)
        padded[:, :4] = x
        return padded.sum(1)

    model = nn.Sequential(nn.Linear(4, 4), Fn(with_padding))
    (incident,) = train(model, lambda number: number == 1 and leftovers.append(NAN)).incidents
    assert incident.repeats is False
    assert "reads memory that it has not written" in str(incident)
    assert "torch.zeros" in str(incident)


@pytest.mark.parametrize("policy", ["skip", lambda incident: "skip"])
def test_one_process_is_warned_but_cannot_rule_out_its_code(policy):
    model = Net()
    device = Flips(model.blocks[1].linear)
    (warning,) = train(model, lambda n: n % 2 and device.to_nan(), 12, on_incident=policy).warnings
    assert warning.startswith("warning: incidents that do not repeat on rank 0")
    assert "3 came there, the latest at steps 1, 3 and 5" in warning
    assert "hardware" not in warning


def warnings_for(ranks, peers, has_doubt=False):
    devices, found = Devices(), []
    nothing = dict.fromkeys(["phase", "module", "tensor", "op", "filename", "lineno"])
    for number, rank in enumerate(ranks):
        devices.note(Incident(step=number, rank=rank, _report="", **nothing), has_doubt)
        if warning := devices.news(peers):
            found.append((number + 1, "hardware" in warning))
    return found


def test_hardware_is_suspected_only_when_chance_and_known_causes_are_ruled_out():
    assert warnings_for([2] * 9, 4) == [(3, True)]
    assert warnings_for([1] * 9, 2) == [(3, False), (5, True)]
    assert warnings_for([2] * 9, 4, has_doubt=True) == [(3, False)]
    assert warnings_for([0, 1, 2, 3] * 9, 4) == []
    assert warnings_for([5, 700, 9, 700, 700], 1024) == [(5, True)]


def test_several_bad_devices_do_not_hide_each_other():
    assert warnings_for([8, 9, 10] * 3, 1024) == [(7, True), (8, True), (9, True)]
