"""Whole training steps on a GPU, with fused AdamW.

No timed step of a watched side is a sweep, so each figure adds a hundredth of what one costs.
"""

import gc
from contextlib import ExitStack, nullcontext

import gpt2
import pytest
import torch
from gpu import DEVICE, SMOKE, finished, llama, needs_gpu
from workloads import Twins, Workload, check_answers, close, peers, with_sweeps

import nancheck

pytestmark = [needs_gpu, pytest.mark.filterwarnings("ignore:Anomaly Detection")]


@pytest.fixture(autouse=True)
def memory_is_free():
    gc.collect()
    torch.cuda.empty_cache()


def twins_of(model, batch, length, autocast=None):
    tokens = torch.randint(model.config.vocab_size, (batch, 8 if SMOKE else length), device=DEVICE)

    def loss_of(model):
        with torch.autocast(DEVICE.type, autocast) if autocast else nullcontext():
            return model(tokens, labels=tokens).loss

    return Twins(Workload(model, loss_of))


def race_steps(race, twins, *, rounds, steps, at_most=0, new_scaler=lambda: None, micro_batches=1):
    """Each side runs `steps` between waits, so that the monitor's wait costs what it does in a run.

    The losses stay on the device, since reading one would make the unwatched side wait too.
    """
    sides, monitors = {}, []
    for name, every in (("unwatched", 0), ("control", 0), ("ordinary", 1000), ("every=1", 1)):
        model, optimizer = twins.make()
        step = twins.unread_step_of(model, optimizer, new_scaler(), micro_batches)
        sides[name] = finished(step, steps)
        if every:
            monitors.append(nancheck.install(model, optimizer, every=every, directory=None))
    with ExitStack() as stack:
        stack.callback(close, monitors)
        check_answers(sides)
        race.run(sides, rounds=2 if SMOKE else rounds, warm=True)
    assert not any(monitor.metrics().get("skipped_steps") for monitor in monitors)
    race.report("unwatched step, ms", [1e3 * s / steps for s in race.seconds["unwatched"]])
    race.seconds["watched"] = with_sweeps(race.seconds["ordinary"], race.seconds["every=1"])
    race.ratio("control", "unwatched")
    race.ratio("watched", "unwatched", at_most=at_most)
    race.ratio("every=1", "unwatched")


@pytest.mark.parametrize("scaler", ["none", "nancheck"])
def test_llama_7b(race, scaler):
    """All in bfloat16, on 16,384 tokens. Both sides have the same scaler."""
    gibibytes = 128 if SMOKE else torch.cuda.get_device_properties(DEVICE).total_memory / 2**30
    if gibibytes < 75:
        pytest.skip("needs 75 GiB")
    micro_batches = 2 if gibibytes > 120 else 8
    race.report("micro-batches", [micro_batches])
    twins = twins_of(llama("7B", dtype=torch.bfloat16), 8 // micro_batches, 2048)
    scales = scaler == "nancheck"
    race_steps(
        race,
        twins,
        rounds=9,
        steps=1,
        at_most=1.003 if scales else 1.01,
        new_scaler=lambda: nancheck.GradScaler(DEVICE.type, 256.0) if scales else None,
        micro_batches=micro_batches,
    )


def test_llama_1b(race):
    """Under float16 autocast with torch's scaler, on 8,192 tokens."""
    twins = twins_of(llama("1B"), 4, 2048, torch.float16)
    scaler = lambda: torch.amp.GradScaler(DEVICE.type, 256.0)  # noqa: E731
    race_steps(race, twins, rounds=11, steps=3, at_most=1.01, new_scaler=scaler)


def test_gpt2(race):
    """On 8,192 tokens, where the host can barely keep the GPU busy."""
    with DEVICE:
        model = llama("toy") if SMOKE else gpt2.build()
    race_steps(race, twins_of(model, 8, 1024, torch.bfloat16), rounds=11, steps=3)


def test_peers(race):
    sides = peers(twins_of(llama("1B"), 4, 2048, torch.bfloat16))
    sides = {name: finished(step) for name, step in sides.items()}
    check_answers(sides)
    race.run(sides, rounds=2 if SMOKE else 7, warm=True)
    for name in list(sides)[1:]:
        race.ratio(name, "unwatched")
