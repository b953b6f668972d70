"""Whole training steps, watched and unwatched. A second unwatched side shows the noise.

The unwatched sides still pass through the process-wide wrappers.
"""

import math

import pytest
import torch
from workloads import (
    EVERY,
    Stopwatch,
    Twins,
    check_answers,
    close,
    language_model,
    peers,
    resnet50,
    tiny_layers,
    with_sweeps,
)

import nancheck
from nancheck._ops.table import read_records

models = pytest.mark.parametrize("workload", [language_model, resnet50])


@models
@pytest.mark.parametrize("mode", ["eager", "compiled"])
def test_steps(race, workload, mode):
    twins, stopwatch, sides, monitors = Twins(workload()), Stopwatch(), {}, []
    inside = {"ordinary": [], "every=1": []}
    with stopwatch.running():
        for name in ("unwatched", "control", *inside):
            model, optimizer = twins.make()
            if name in inside:
                every = 1 if name == "every=1" else EVERY
                monitors.append(nancheck.install(model, optimizer, every=every, directory=None))
            runnable = torch.compile(model, fullgraph=True) if mode == "compiled" else model
            sides[name] = stopwatch.lapping(
                twins.step_of(runnable, optimizer), inside.get(name, [])
            )
        check_answers(sides)
        race.run(sides, rounds=11, warm=True)
        for name, laps in inside.items():  # one more step, to see where that time goes
            scans = Stopwatch()
            with scans.counting_scans() as sizes:
                sides[name]()
            race.report(f"{name}: GB scanned", [sum(sizes) / 1e9])
            race.report(f"{name}: GB/s", [sum(sizes) / 1e9 / scans.seconds])
            race.report(f"{name}: share in scans", [scans.seconds / laps.pop()])
    close(monitors)
    race.microseconds("unwatched")
    race.ratio("control", "unwatched")
    race.seconds["watched"] = with_sweeps(race.seconds["ordinary"], race.seconds["every=1"])
    race.ratio("watched", "unwatched", at_most=1.01)
    race.ratio("every=1", "unwatched", at_most=1.05)
    race.seconds["inside, watched"] = with_sweeps(inside["ordinary"][1:], inside["every=1"][1:])
    race.seconds["inside, every=1"] = inside["every=1"][1:]
    race.ratio("inside, watched", "unwatched", at_most=0.01)
    race.ratio("inside, every=1", "unwatched", at_most=0.05)


@pytest.mark.filterwarnings("ignore:Anomaly Detection")
@models
def test_peers(race, workload):
    sides = peers(Twins(workload()))
    check_answers(sides)
    race.run(sides, rounds=3, warm=True)
    for name in list(sides)[1:]:
        race.ratio(name, "unwatched")


@pytest.mark.filterwarnings("ignore:Anomaly Detection")
def test_tiny_layers(race):
    twins = Twins(tiny_layers())
    sides = peers(twins) | {"control": twins.step_of(*twins.make())}
    model, optimizer = twins.make()
    for module in model.modules():
        module.register_forward_hook(lambda *_: None)
    optimizer.register_step_pre_hook(
        lambda *_: scanned.append(len(read_records([p.grad for p in parameters])))
    )
    parameters, scanned = list(model.parameters()), []
    sides["floor"] = twins.step_of(model, optimizer)  # empty hooks, and one scan of the gradients
    monitors = []
    for name, every in (("ordinary", 10**9), ("every=1", 1)):
        model, optimizer = twins.make()
        monitors.append(nancheck.install(model, optimizer, every=every, directory=None))
        sides[name] = twins.step_of(model, optimizer)
    check_answers(sides)
    race.run(sides, rounds=61, calls=5)
    close(monitors)
    assert set(scanned) == {200}
    race.microseconds("unwatched")
    race.seconds["watched"] = with_sweeps(race.seconds["ordinary"], race.seconds["every=1"])
    for name in list(race.seconds)[1:]:
        race.ratio(name, "unwatched", at_most=1.1 if name == "watched" else 0)


def test_with_the_scaler(race):
    """All that nancheck does in a step, against torch's unscale and clip with nothing watched."""
    workload = language_model()
    twins, stopwatch, laps, norms = Twins(workload), Stopwatch(), {"nancheck": [], "torch": []}, []

    def side(name):
        model, _ = twins.make()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.0)  # unfused, so that it is unscaled
        scaler = (nancheck if name == "nancheck" else torch.amp).GradScaler("cpu")

        @stopwatch.timed
        def unscale_and_clip():
            if name == "nancheck":
                return scaler.unscale_(optimizer, max_norm=1.0)
            scaler.unscale_(optimizer)
            return torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)

        def step():
            scaler.scale(workload.loss_of(model)).backward()
            norms.append(unscale_and_clip().item())
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()

        monitor = nancheck.install(model, optimizer, directory=None) if name == "nancheck" else None
        return stopwatch.lapping(step, laps[name]), monitor

    (ours, monitor), (theirs, _) = side("nancheck"), side("torch")
    with stopwatch.running():
        race.run({"nancheck": ours, "torch": theirs}, rounds=7)
    close([monitor])
    assert norms == pytest.approx([norms[0]] * len(norms), rel=1e-2) and norms[0] > 1
    race.seconds = {name: seconds[1:] for name, seconds in laps.items()}
    race.ratio("nancheck", "torch", at_most=1)


def test_from_harm_to_the_report(race):
    """The fault is in the last block, so nearly the whole pass is replayed."""
    twins = Twins(language_model())
    model, optimizer = twins.make()
    faults = {
        "forward": lambda x: x * (x.abs() - 1e9).sqrt(),
        "backward": lambda x: x + (0 * x).sqrt(),
    }
    armed = []
    hook = lambda module, args, output: faults[armed[0]](output) if armed else None  # noqa: E731
    model.transformer.h[-1].mlp.act.register_forward_hook(hook)
    monitor = nancheck.install(model, optimizer, on_incident="skip", directory=None)
    step, stopwatch, laps = twins.step_of(model, optimizer), Stopwatch(), {}

    def failing(phase):
        armed[:] = [phase]
        step()
        armed.clear()
        assert (monitor.incidents[-1].phase, monitor.incidents[-1].op) == (phase, "sqrt")

    step()
    sides = {"ordinary": twins.step_of(*twins.make())}
    for phase in faults:
        sides[phase] = stopwatch.lapping(lambda p=phase: failing(p), laps.setdefault(phase, []))
    with monitor, stopwatch.running():
        race.run(sides, rounds=3, warm=True)
    race.seconds |= laps
    for phase in faults:
        race.ratio(phase, "ordinary", at_most=5)
    assert math.isfinite(step())
