"""An incident leads to the row of the data set."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from loops import NAN, Fn, sgd, watch
from torch import nn

from nancheck._report.stored import read_incident

pytestmark = pytest.mark.usefixtures("device")


def logarithm():
    model = nn.Sequential(Fn(torch.log), nn.Linear(4, 1))
    return model, sgd(model)


def batch(*bad, shape=(8, 4)):
    values = torch.ones(shape)
    for index in bad:
        values[index] = -1
    return values


def incident_of(x, tags=None, loss=torch.mean, **options):
    model, optimizer = logarithm()
    with watch(model, **options) as monitor:
        if tags is not None:
            monitor.tag(tags)
        loss(model(x)).backward()
        optimizer.step()
    return monitor.incidents[0]


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        (None, (2, 5)),
        (list("abcdefgh"), ("c", "f")),
        (range(100, 108), (102, 105)),
        (torch.arange(100, 108), (102, 105)),
        (np.arange(100, 108), (102, 105)),
        ([("shard", n) for n in range(8)], (("shard", 2), ("shard", 5))),
    ],
)
def test_samples_are_tags_or_else_indices(tags, expected):
    incident = incident_of(batch(2, 5), tags)
    assert incident.samples == expected
    assert list(map(type, incident.samples)) == list(map(type, expected))
    assert repr(expected[0]) in str(incident)


def test_an_input_and_a_loss_have_samples_too():
    assert incident_of(batch().index_fill(0, torch.tensor(3), NAN), list("abcdefgh")).samples == (
        "d",
    )
    loss = lambda y: (y[:, 0] * 0 + batch(6)[:, 0]).sqrt().mean()  # noqa: E731
    assert incident_of(batch(), list("abcdefgh"), loss).samples == ("g",)


def test_none_where_they_are_not_established():
    assert incident_of(batch(), loss=lambda y: (y.mean() * 0 - 1).log()).samples is None
    incident = incident_of(batch(2), ["too", "few"])
    assert incident.samples is None
    assert "2 tags for a batch of 8" in str(incident)


def test_tags_are_for_one_call_and_are_copied():
    (model, optimizer), ids = logarithm(), torch.arange(8)
    monitor = watch(model, on_incident="skip")
    for number in range(4):
        monitor.tag(ids.add_(10))
        model(batch(1) if number == 1 else batch()).mean().backward()
    optimizer.step()
    model(batch(1)).mean().backward()
    optimizer.step()
    assert [incident.samples for incident in monitor.incidents] == [(21,), (1,)]


@pytest.mark.parametrize(
    "tags", ["abc", 3, {1, 2}, None, iter([1]), torch.ones(2, 2), torch.tensor(1)]
)
def test_bad_tags_are_refused(tags):
    with pytest.raises((TypeError, ValueError), match=r"Monitor\.tag: `ids` must"):
        watch(nn.Linear(1, 1)).tag(tags)


def test_positions_along_a_sequence():
    x = batch((1, 2), (1, 3), (1, 4), (1, 6), shape=(2, 7, 4))
    assert "sample 1 of the batch (dimension 0) is affected, at positions 2 to 4 and 6" in str(
        incident_of(x)
    )
    assert "position" not in str(incident_of(batch((1, 2))))


def test_tags_stay_text_and_are_saved():
    incident = incident_of(batch(0, 1), ["\x1b[2Ja\nb", Path("c"), *range(6)], directory="out")
    assert "\x1b" not in str(incident)
    (folder,) = Path("out").iterdir()
    assert read_incident(folder)[0].samples == ("\x1b[2Ja\nb", "c")
    assert json.loads((folder / "incident.json").read_text())["incident"]["repeats"] is True


def plain(model, x):
    model(x).mean().backward()


def keeps_its_graph(model, x):
    model(x).mean().backward(retain_graph=True)


def with_a_teacher(model, x):
    with torch.no_grad():
        target = model(x.abs())
    (model(x) - target).mean().backward()


def two_views(model, x):
    (model(x.abs()) + model(x)).mean().backward()


def leaves_out_the_first(model, x):
    loss = model(x).mean()
    if x[0, 0] == 1:
        loss.backward()


@pytest.mark.parametrize("bad", [1, 3])
@pytest.mark.parametrize(
    "run", [plain, keeps_its_graph, with_a_teacher, two_views, leaves_out_the_first]
)
def test_micro_batches_are_counted_as_the_loop_does(run, bad):
    model, optimizer = logarithm()
    monitor = watch(model)
    for number in range(4):
        run(model, batch(1) if number == bad else batch() + (number == 0))
    optimizer.step()
    assert f"micro-batch {bad + 1} of 4" in str(monitor.incidents[0])


@pytest.mark.parametrize("bad", [0, 1, 3])
def test_so_is_one_that_the_loop_leaves_for_its_loss(bad):
    model, optimizer = logarithm()
    monitor = watch(model)
    for number in range(4):
        loss = model(batch(1) if number == bad else batch()).mean()
        if loss.isfinite():
            loss.backward()
    optimizer.step()
    headline = str(monitor.incidents[0]).splitlines()[0]
    assert headline.endswith((f"micro-batch {bad + 1} of 4", f"micro-batch {bad + 1}"))


@pytest.mark.parametrize(
    ("arrange", "expected"),
    [
        (lambda y: y[torch.arange(4), torch.zeros(4, dtype=torch.long)], (1,)),
        (lambda y: y - 0 * y.mean(0), (1,)),
        (lambda y: y.flip(1), (1,)),
        (lambda y: y[torch.tensor([3, 2, 1, 0])], None),
        (lambda y: y[:, 0].sort().values, None),
        (lambda y: y.amin(0), None),  # there are as many features as samples
    ],
)
def test_no_sample_is_named_once_the_loss_has_rearranged_them(arrange, expected):
    model, x = nn.Linear(4, 4, bias=False), batch((1, 0), shape=(4, 4))
    nn.init.eye_(model.weight)
    with watch(model) as monitor:
        (2 * arrange(model(x))).log().sum().backward()
    assert (monitor.incidents[0].op, monitor.incidents[0].samples) == ("log", expected)


@pytest.mark.parametrize("count", [2, 3, 8])
@pytest.mark.parametrize("in_dicts", [False, True])
def test_the_channel_of_an_image_in_a_list_is_no_sample(count, in_dicts):
    def stack(items):
        return torch.stack([item["image"] if in_dicts else item for item in items])

    model, images = nn.Sequential(Fn(stack), nn.Linear(4, 1)), list(torch.ones(count, 3, 4, 4))
    images[-1][0] = NAN
    with watch(model) as monitor:
        model([{"image": image} for image in images] if in_dicts else images).mean().backward()
    assert [found.samples for found in monitor.incidents] == [None]


def test_a_list_of_inputs_and_targets_has_samples():
    model = nn.Sequential(Fn(lambda pair: pair[0].log() - pair[1]), nn.Linear(4, 1))
    with watch(model) as monitor:
        model([batch(5), torch.ones(8, 1)]).mean().backward()
    assert [found.samples for found in monitor.incidents] == [(5,)]


@pytest.mark.parametrize("is_given", [False, True])
def test_a_class_is_no_sample_though_there_are_as_many(is_given):
    model, counts = nn.Linear(4, 8), torch.ones(8).index_fill(0, torch.tensor(2), 0)
    given = 1 / counts
    with watch(model) as monitor:
        (model(batch()) * (given if is_given else 1 / counts)).mean().backward()
    assert [found.samples for found in monitor.incidents] == [None]
