"""nancheck.install: joins the watch, the diagnosis and the report."""

import os
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from torch import nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from nancheck import _arguments, _log, _patches, _torch
from nancheck._adapters.wrappers import layers_of
from nancheck._capture.savepoint import size_of
from nancheck._hooks.attention import Start
from nancheck._hooks.function_mode import listen
from nancheck._hooks.threads import machine
from nancheck._incident import Incident
from nancheck._inventory import choose_blocks, name_filter, share_of_host_memory
from nancheck._monitor import Monitor, uninstall
from nancheck._recovery.policy import Action, Policy, Strikes
from nancheck._recovery.snapshots import Snapshots, worth_keeping
from nancheck._report.folders import Archive
from nancheck._report.step_saving import DEFAULT_LIMIT, StepSaver
from nancheck._step.ranks import own_rank
from nancheck._step.watch import Settings, active_watches

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

Choice = Literal["raise", "warn", "skip", "rollback"]


def install(
    model: nn.Module,
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    *,
    on_incident: Choice | Callable[[Incident], Choice] = "raise",
    every: int = 100,
    directory: str | os.PathLike[str] | None = "nancheck-reports",
    scaler: GradScaler | None = None,
    start_step: int = 0,
    include: str | Sequence[str] | None = None,
    exclude: str | Sequence[str] | None = None,
    outside: bool = True,
    replay_bytes: int = 2**28,
    max_skips: int = 10,
    snapshot_every: int | None = None,
    snapshot_bytes: int | None = None,
    save_tensors: bool | int = False,
    process_group: "ProcessGroup | Literal[False] | None" = None,
    lag: int = 0,
    on_spike: Literal["warn", "skip"] = "warn",
) -> Monitor:
    """Watch a model, and report where a NaN or inf that harms it was born.

    A second `install` on the same model replaces the first.

    Args:
        model: The model, or a torch.compile or DistributedDataParallel wrapper around it.
        optimizer: The optimizer, or a list of them. By default, any that holds one of the model's
            parameters.
        on_incident: "raise" raises NonFiniteError before the update, with the buffers restored.
            "warn" logs each cause once and changes nothing. "skip" drops the step. "rollback" also
            restores the last snapshot if weights or optimizer state are damaged. A callable gets
            the incident and returns one of the four.
        every: Steps between sweeps, which read every module, parameter and optimizer state.
        directory: Where reports are saved. It is created for the first one; None saves nothing.
        scaler: The loss scaler. Needed only with `outside=False`.
        start_step: The number of the first step, for a resumed run.
        include: Patterns, such as "decoder.*", for the modules to measure, with all inside them.
        exclude: Patterns for modules not to measure. Neither changes what counts as an incident.
        outside: False changes nothing in torch. It needs `optimizer`, and sees code outside
            the model only through the gradients that come back.
        replay_bytes: How much of a step's inputs to keep. A step with more is not replayed.
        max_skips: How many steps in a row may be skipped or rolled back before it raises.
        snapshot_every: Steps between snapshots for a rollback. By default, `every`.
        snapshot_bytes: The most host memory that a snapshot may take. By default, this rank's share
            of half of the machine's; 0 takes none.
        save_tensors: Also save the batch, random state and model state of an incident, for
            `nancheck.replay`. True allows 2 GiB; a number is the limit in bytes.
        process_group: The ranks that judge each step together. By default, the model's DDP or mesh
            group; False keeps this rank by itself.
        lag: How many steps later the host may learn of a bad one, so that it never waits for the
            device. The updates in between are held back too. It needs a fused optimizer.
        on_spike: "skip" drops a step whose gradient norm or loss is far above the recent ones.
            "warn" only says so.
    """
    _arguments.expect("model", "a torch.nn.Module", model, nn.Module)
    policy = _arguments.policy(on_incident)
    _arguments.expect("scaler", "a torch.amp.GradScaler or None", scaler, GradScaler | None)
    _arguments.expect("outside", "True or False", outside, bool)
    settings = Settings(
        every=_arguments.integer("every", every, 1),
        start_step=_arguments.integer("start_step", start_step, 0),
        replay_bytes=_arguments.integer("replay_bytes", replay_bytes, 0),
        outside=outside,
        skips_spikes=_arguments.choice("on_spike", on_spike, ("warn", "skip")) == "skip",
        lag=_arguments.integer("lag", lag, 0),
        optimizers=_arguments.optimizers(optimizer, outside),
        measures=name_filter(
            _arguments.patterns("include", include), _arguments.patterns("exclude", exclude)
        ),
        process_group=_arguments.process_group(process_group),
    )
    *wrappers, model = layers_of(model)
    strikes = Strikes(_arguments.integer("max_skips", max_skips, 0))
    snapshot_every = every if snapshot_every is None else snapshot_every
    snapshots = _snapshots(model, policy, snapshot_every, snapshot_bytes)
    archive = _archive(model, _arguments.directory(directory), save_tensors)

    for watch in active_watches():
        if watch.model is model:
            try:
                machine.read_updates(watch)
            finally:
                uninstall(watch)
    monitor, patches = Monitor(model, settings, policy, strikes, snapshots, archive), ExitStack()
    _torch.forget_code_compiled_for(set(map(type, [model, *choose_blocks(model)])))
    patches.enter_context(_patches.stack_room)
    if outside:
        _patches.patch_process(patches, settings)
    else:
        _patches.patch_instances(patches, model, settings.optimizers, scaler)
    if snapshots.are_kept or lag:
        _patches.patch_loading(patches, model, outside=outside)
    # Runs once: at `close`, or when the model is dropped without one.
    monitor._watch.undo.callback(weakref.finalize(model, patches.close))
    monitor._watch.meet(wrappers)
    named = (*monitor._watch.named_modules(), *model.named_parameters())
    if not any(settings.measures(name) for name, _ in named):
        _log.warn(
            "nancheck.install: `include` and `exclude` leave no module to measure. They take "
            'shell patterns such as "decoder.*", on the names in `named_modules()`'
        )
    if outside:  # a model that only infers must not pay for notes between its calls
        listen(Start.STEP, trains=monitor._watch.is_trainable and model.training)
    return monitor


def _snapshots(model: nn.Module, policy: Policy, every: int, limit: int | None) -> Snapshots:
    every = _arguments.integer("snapshot_every", every, 1)
    limit = share_of_host_memory() if limit is None else limit
    limit = _arguments.integer("snapshot_bytes", limit, 0)
    if isinstance(policy, Action) and policy is not Action.ROLLBACK:
        return Snapshots(every, 0)
    # In a distributed run, the model may yet be sharded.
    size = size_of(worth_keeping(list(model.parameters())), ()) if own_rank() is None else 0
    if policy is Action.ROLLBACK and (size > limit or not limit):
        raise ValueError(
            f'nancheck.install: on_incident="rollback" needs a snapshot of at least {size} bytes, '
            f"and three times that with Adam; got snapshot_bytes={limit}"
        )
    return Snapshots(every, limit)


def _archive(model: nn.Module, directory: Path | None, save_tensors: bool | int) -> Archive | None:
    if save_tensors is False:
        return None if directory is None else Archive(directory, None)
    limit = DEFAULT_LIMIT if save_tensors is True else _arguments.size("save_tensors", save_tensors)
    if directory is None:
        raise ValueError("nancheck.install: `save_tensors` needs a `directory`; got None")
    return Archive(directory, StepSaver(model, limit))
