"""Whole steps, watched and unwatched, end to end. A second unwatched side shows the noise."""

import math
from contextlib import contextmanager

import pytest
import torch
from workloads import (
    EVERY,
    Twins,
    check_answers,
    close,
    language_model,
    llama,
    narrow_llama,
    peers,
    resnet50,
    small_llama,
    tiny_layers,
    with_sweeps,
)

import nancheck
from nancheck import _C

NEVER = 10**9
EVERY_OF = {"ordinary": NEVER, "every=1": 1}
SIDES = ("unwatched", "control", *EVERY_OF)


def report_steps(race, *, watched, swept=0):
    race.microseconds("unwatched")
    race.ratio("control", "unwatched")
    if "watched" not in race.seconds:
        race.seconds["watched"] = with_sweeps(race.seconds["ordinary"], race.seconds["every=1"])
    race.ratio("watched", "unwatched", at_most=watched)
    race.ratio("every=1", "unwatched", at_most=swept)


def race_twins(race, workload, prepare, seconds):
    """The unwatched twins pass through the process-wide wrappers, which is too little to show."""
    twins, sides, monitors, read = Twins(workload), {}, [], {}

    @contextmanager
    def counting(name):
        before = _C.bytes_read()
        yield
        read[name] = _C.bytes_read() - before

    for name in SIDES:
        model, optimizer = twins.make()
        if name in EVERY_OF:
            monitors.append(
                nancheck.install(model, optimizer, every=EVERY_OF[name], directory=None)
            )
        sides[name] = twins.step_of(prepare(model), optimizer)
    check_answers(sides)
    race.run(sides, rounds=200, seconds=seconds, around=counting, warm=True)
    close(monitors)
    report_steps(race, watched=1.005, swept=1.05)
    for name in EVERY_OF:
        race.report(f"{name}: GB scanned", [read[name] / 1e9])


def race_one_model(race, model, step, *, calls, seconds, every_of=EVERY_OF):
    """A monitor is installed for each watched turn, so the others run on a torch with no patch."""
    answers = []

    @contextmanager
    def turn(name):
        every = every_of.get(name)
        monitors = [nancheck.install(model, every=every, directory=None)] if every else []
        answers.extend(float(step()) for _ in range(2))
        yield
        close(monitors)

    sides = dict.fromkeys(["unwatched", "control", *every_of], step)
    race.run(sides, rounds=200, calls=calls, seconds=seconds, around=turn)
    assert set(answers) == {answers[0]}


@pytest.mark.targets
@pytest.mark.parametrize("workload", [language_model, small_llama, resnet50])
def test_steps(race, workload):
    race_twins(race, workload(), lambda model: model, 50 if workload is small_llama else 280)


@pytest.mark.parametrize("workload", [language_model, resnet50])
def test_compiled_steps(race, workload):
    race_twins(race, workload(), lambda model: torch.compile(model, fullgraph=True), 200)


@pytest.mark.targets
@pytest.mark.parametrize("workload", [narrow_llama, tiny_layers])
def test_host_bound_steps(race, workload):
    twins, is_tiny = Twins(workload()), workload is tiny_layers
    model, optimizer = twins.make()
    step = twins.step_of(model, optimizer)
    race_one_model(race, model, step, calls=20 if is_tiny else 5, seconds=20 if is_tiny else 40)
    report_steps(race, watched=1.1 if is_tiny else 1.03)


@pytest.mark.targets
def test_generate(race):
    model, prompt, tokens = llama(8, 128, 1000).eval(), torch.arange(16)[None], 16
    options = {"max_new_tokens": tokens, "min_new_tokens": tokens, "pad_token_id": 0}

    def generate():
        return model.generate(prompt, do_sample=False, **options).sum()

    # A turn is long enough to hold a call that is recorded, and not only glanced at.
    every_of = {"watched": EVERY, "every=1": 1}
    race_one_model(
        race, model, generate, calls=math.ceil(EVERY / tokens), seconds=330, every_of=every_of
    )
    race.seconds = {name: [s / tokens for s in laps] for name, laps in race.seconds.items()}
    report_steps(race, watched=1.05)


@pytest.mark.filterwarnings("ignore:Anomaly Detection")
@pytest.mark.parametrize("workload", [language_model, resnet50, tiny_layers])
def test_peers(race, workload):
    sides = peers(Twins(workload()))
    check_answers(sides)
    race.run(sides, rounds=61, calls=5 if workload is tiny_layers else 1, seconds=100, warm=True)
    for name in list(sides)[1:]:
        race.ratio(name, "unwatched")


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
    step = twins.step_of(model, optimizer)

    def failing(phase):
        armed[:] = [phase]
        step()
        armed.clear()
        assert (monitor.incidents[-1].phase, monitor.incidents[-1].op) == (phase, "sqrt")

    step()
    sides = {"ordinary": twins.step_of(*twins.make())}
    sides |= {phase: lambda phase=phase: failing(phase) for phase in faults}
    with monitor:
        race.run(sides, rounds=3, warm=True)
    for phase in faults:
        race.ratio(phase, "ordinary", at_most=6)
    assert math.isfinite(step())
