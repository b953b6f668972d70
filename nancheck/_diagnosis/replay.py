"""Runs a tape again under the tracer."""

import math
import sys
import warnings
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import dropwhile, zip_longest
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from nancheck import _torch
from nancheck._capture.recording import Recording
from nancheck._capture.tape import Call, Entry, Given, GradientOf, Kind, State, Value
from nancheck._capture.trees import Copier, leaves, tensors_in
from nancheck._diagnosis.finding import Suspicion
from nancheck._diagnosis.origin import Origin
from nancheck._diagnosis.parking import park
from nancheck._diagnosis.sandbox import Sandbox, Unavailable, writable_alias
from nancheck._diagnosis.shares import Shares
from nancheck._diagnosis.step_tracer import StepTracer
from nancheck._diagnosis.taint import storage_of
from nancheck._diagnosis.traced_runner import TracedRunner
from nancheck._diagnosis.tracer import NeedsOtherRanks
from nancheck._diagnosis.weights import Weights
from nancheck._faults import is_meant
from nancheck._hooks.threads import traffic
from nancheck._hooks.updates import ReplayReachedUpdate
from nancheck._incident import NonFiniteError
from nancheck._ops.table import read_stats
from nancheck._step.adapter import NO_STAGE, Link
from nancheck._step.records import RecordLog, Role, Visit
from nancheck._step.together import Course, Together
from nancheck._step.watch import Watch, link_of


class HarmNotRepeated(Unavailable):
    """Everything ran, and came out finite."""

    faithful: RecordLog | None = None  # the replay's records, if it was; see repetition.py
    suspicion: Suspicion | None = None


CANNOT_REPLAY = (Unavailable, MemoryError, torch.OutOfMemoryError)
_NO_PARTNER = "it communicates with ranks that could not replay it too"
_OVERWRITTEN = "it has overwritten a buffer or a cache that it began by reading"
_SMALL_MODEL = 2**20  # parameters


def _was_not_kept(nothing: None) -> Tensor:
    raise Unavailable("its forward takes a derivative")


class Replay:
    def __init__(self, recording: Recording, sandbox: Sandbox, scale: float | None) -> None:
        self.recording, self.sandbox, self._scale = recording, sandbox, scale
        self.log = RecordLog()
        self.passed_on: list[Origin] = []  # to another stage of a pipeline
        self.in_gradients: list[Origin] = []  # of stand-ins, which an engine would have taken
        self.into_inputs: list[Origin] | None = None  # if their graphs are older than the step
        self._weights = Weights(sandbox, partial(self._note, self.in_gradients))
        self.tracer = StepTracer(sandbox, self._weights, _together_of(recording))
        for watch in recording.snapshots:
            if watch.model is not None and (shards := watch.shards or watch.find_shards()):
                self._weights.add(watch, watch.model, shards)
        self._weights.install()
        self.tracer.parameters = [p for watch in recording.snapshots for p in watch.parameters()]
        self.obstacle: str | None = None  # the first reason why an entry did not run
        self.unwritten: set[tuple[Role, Visit]] = set()  # records that chance had a part in
        self.shares: Shares | None = None
        self.clipped: list[Tensor] = []  # no clip runs once one of their gradients is non-finite
        self.is_abridged = False  # it left out a clip, or the sums of its gradients
        self.has_room_for_gradients = False
        self.dropped: dict[int, list[Origin]] = {}  # the origins in gradients, by their leaf's id
        self.errors: dict[Entry, Exception] = {}
        self._values: dict[Value, Tensor] = {}
        self._wanted: set[Value] = set()
        self._first_node = _torch.next_node_number()

    def run(self, entries: list[Entry], *wanted: Value | None) -> None:
        """The step's own graph may still be there, so a large model's may not fit too."""
        tape = self.recording.tape
        size = sum(p.numel() for p in self.tracer.parameters if not nn.parameter.is_lazy(p))
        is_large = size > _SMALL_MODEL or any(watch.shards for watch in self.recording.snapshots)
        if tape.needs_graph or not is_large or any(e.kind is Kind.BACKWARD for e in entries):
            self._run(entries, wanted)
            return
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: None, _was_not_kept):
            self._run(entries, wanted)
        tape.needs_graph = self.obstacle is not None

    def _run(self, entries: list[Entry], wanted: tuple[Value | None, ...]) -> None:
        self._wanted = set(filter(None, wanted))
        for call in (entry for entry in entries if isinstance(entry, Call)):
            saved = (d.values() for d in call.attributes.values() if isinstance(d, dict))
            tensors = (value for values in saved for value in values if isinstance(value, Tensor))
            self._wanted.update(filter(None, map(self.recording.tape.value_of, tensors)))
        order: dict[Any, int] = {
            entry: position for position, entry in enumerate(self.recording.tape.entries)
        }
        for entry, following in zip_longest(entries, entries[1:]):
            try:
                self._run_entry(entry)
            except ReplayReachedUpdate:
                break
            except NeedsOtherRanks:
                raise Unavailable(_NO_PARTNER) from None
            except Unavailable as reason:
                self.obstacle = self.obstacle or str(reason)
            except Exception as error:  # from the user's code, which may not like running twice
                if is_meant(error) and not isinstance(error, NonFiniteError):
                    raise
                self.obstacle = self.obstacle or f"running it again raised {error!r:.200}"
                self.errors[entry] = error
            # A value's last use may be an entry that is left out, and it holds a whole graph.
            passed = order.get(following, order.get(entry, -1) + 1)
            done = [
                v
                for v in self._values
                if v.last_use is entry or order.get(v.last_use, passed) < passed
            ]
            for value in (value for value in done if value not in self._wanted):
                del self._values[value]
        self._require_state_from_before(entries)

    def _require_state_from_before(self, entries: list[Entry]) -> None:
        """The step's records can vouch for the rest of a replay, but not for a NaN that it found.

        A step with gradients has other checks for its weights and buffers.
        """
        if not (entries and (self.tracer.found_spoiled or entries[0].was_glanced_at)):
            return
        copies = {storage for storage, given in self.tracer.given.items() if given.is_copy}
        checked = () if entries[0].is_alone else self.tracer.state
        stale = self.sandbox.carried().difference(copies, checked)
        if stale and (entries[0].was_glanced_at or not stale.isdisjoint(self.tracer.found_spoiled)):
            raise Unavailable(_OVERWRITTEN)

    def _note(self, origins: list[Origin], tensor: Tensor) -> None:
        origins += self.tracer.origins_of(tensor)

    def _note_gradient(self, origins: list[Origin], tensor: Tensor) -> None:
        """A hook that stayed would close a cycle that the garbage collector cannot see."""
        self.sandbox.enter_context(tensor.register_hook(partial(self._note, origins)))

    def _link(self, call: Entry | None) -> Link:
        return (
            link_of(self.recording.snapshots, call.function) if isinstance(call, Call) else NO_STAGE
        )

    def _follow_stage(self, entry: Entry) -> None:
        """Activations come from the stage before, and their gradients from the one after."""
        args, kwargs = entry.arguments
        values = [v for _, v in leaves(args, stop_at=Value) if isinstance(v, Value)]
        if entry.kind is Kind.BACKWARD and any(self._link(v.source).later for v in values):
            values += [v for _, v in leaves(kwargs, stop_at=Value)]
        elif not self._link(entry).earlier:
            return
        for given in (value for value in values if isinstance(value, Given)):
            self.tracer.from_other_stages.add(given)
            if isinstance(entry, Call) and given.requires_grad:
                self._note_gradient(self.passed_on, self.tensor_for(given))

    def tensor_for(self, value: Value) -> Tensor:
        if isinstance(value, State):
            if value.tensor.requires_grad and value.tensor.is_leaf:
                self.sandbox.guard_leaf(value.tensor)  # the entry may clear its gradient
            return self.sandbox.stand_in(value.tensor)
        if isinstance(value, GradientOf):
            leaf = value.parameter
            gradient = (self.tensor_for(leaf) if isinstance(leaf, Value) else self._leaf(leaf)).grad
            if gradient is None:
                raise Unavailable("it uses a gradient from before the step")
            return gradient
        if value not in self._values:
            if not isinstance(value, Given):
                raise Unavailable("it uses a tensor that could not be computed again")
            self._values[value] = self._thaw(value)
            if value.requires_grad and value.is_leaf:
                self._wanted.add(value)  # its gradient may be asked for later
        return self._values[value]

    def spoiled_gradients(self, leaves: list[Tensor]) -> dict[int, list[Origin]]:
        """The origins in each one's gradient, by its id."""
        gradients = self.gradients_of(leaves)
        found = zip(gradients.items(), read_stats(list(gradients.values())), strict=True)
        spoiled = {key: self.tracer.origins_of(g) for (key, g), stats in found if stats.nonfinite}
        return spoiled | {key: origins for key, origins in self.dropped.items() if origins}

    def drop_gradients_if_crowded(self, checked: list[Tensor]) -> None:
        """Beside the step's own, each is read and dropped as it arrives. Neither their sums nor the
        clip are then computed, so the replay may not show the harm."""
        own = [
            p for p in checked if type(p) is nn.Parameter and p is self._leaf(p) and p.requires_grad
        ]
        is_small = sum(map(Tensor.numel, own)) <= _SMALL_MODEL
        if (
            self.has_room_for_gradients
            or is_small
            or _touches_gradients(self.recording.tape.entries)
        ):
            return
        self.is_abridged = True
        for leaf in own:
            self.sandbox.enter_context(leaf.register_post_accumulate_grad_hook(self._drop_gradient))

    def _drop_gradient(self, leaf: Tensor) -> None:
        if leaf.grad is not None:
            self._note(self.dropped.setdefault(id(leaf), []), leaf.grad)
            leaf.grad = None

    def gradients_of(self, leaves: list[Tensor]) -> dict[int, Tensor]:
        return {id(leaf): g for leaf in leaves if (g := self._gradient_of(leaf)) is not None}

    def _gradient_of(self, leaf: Tensor) -> Tensor | None:
        """A leaf that is no parameter, such as an image being optimised, was copied."""
        value = self.recording.tape.value_of(leaf)
        return (self._values.get(value, leaf) if value else self._leaf(leaf)).grad

    def _leaf(self, leaf: Tensor) -> Tensor:
        return self.sandbox.stand_in(leaf) if isinstance(leaf, nn.Parameter) else leaf

    def store(self, entry: Entry, key: Hashable, tensor: Tensor) -> None:
        value = entry.results.get(key)
        if value is not None and (value.last_use is not None or value in self._wanted):
            self._values[value] = tensor

    def _thaw(self, given: Given) -> Tensor:
        if given.tensor is None:
            limit = self.recording.tape.byte_limit
            raise Unavailable(f"its inputs are larger than replay_bytes={limit}")
        if given.version not in (None, _torch.version(given.tensor)):
            raise Unavailable("a large tensor that it used has been overwritten since")
        with torch.inference_mode(False), torch.enable_grad():
            tensor = writable_alias(given.tensor)
            if given.requires_grad:
                tensor.requires_grad_()
                tensor = tensor if given.is_leaf else tensor.clone()
            if given.requires_grad and not given.is_leaf:
                self.into_inputs = [] if self.into_inputs is None else self.into_inputs
                self._note_gradient(self.into_inputs, tensor)
        if (storage := storage_of(tensor)) is not None:
            self.tracer.given[storage] = given
        return tensor

    def _argument(self, entry: Entry, value: Value, in_object: bool) -> Tensor:
        tensor = self.tensor_for(value)
        if entry.kind is Kind.CALL and not self.recording.outside and tensor.grad_fn is not None:
            # Each call gets the gradients that really came back to it, and no others.
            return tensor.detach().requires_grad_()
        return tensor

    def _run_entry(self, entry: Entry) -> None:
        if entry.kind is Kind.CLIP and (self.is_abridged or self.spoiled_gradients(self.clipped)):
            self.is_abridged = True  # it would only spread that, and slowly
            return
        adapters = [adapter for watch in self.recording.snapshots for adapter in watch.adapters]
        if any(
            a.owns(hook) for hook in entry.arguments[0][1:2] if callable(hook) for a in adapters
        ):
            return
        self._follow_stage(entry)
        self.tracer.notes_reads = entry.kind is Kind.CALL
        args, kwargs = Copier(Value, partial(self._argument, entry)).copy(entry.arguments)
        if entry.kind is Kind.SCALE and self._scale is not None:
            args = (*args[:-1], self._scale)
        if entry.kind is Kind.BACKWARD and self._scale and not self.recording.outside:
            args = (args[0], self._rescaled(args[1]))
        if entry.random is not None:
            entry.random.restore()
        if isinstance(entry, Call):
            self.sandbox.rewind(entry, self._replayed)
            self._weights.install()
        self._name_state(entry)
        if self.tracer.random is not None:
            self.tracer.random.begin_entry(entry.is_compiled)
        self.tracer.takes_python_data = entry.kind is Kind.CALL and _has_nan((args, kwargs))
        self.tracer.places.begin(entry, sys._getframe())
        if entry.kind is Kind.BACKWARD:
            self._prepare_backward(entry, args, kwargs)
        with self._lending_weights(entry), entry.modes.applied(), self.tracer:
            if isinstance(entry, Call):
                runner = TracedRunner(entry, self.log, partial(self.store, entry), self.tracer)
                runner.unwritten, runner.shares = self.unwritten, self.shares
                outputs = runner.run(args, kwargs)
                for tensor in outputs if self._link(entry).later else ():
                    self._note(self.passed_on, tensor)
            else:
                for index, tensor in enumerate(tensors_in(entry.function(*args, **kwargs))):
                    if entry.kind is not Kind.FUNCTION:
                        self.store(entry, index, tensor)
                    elif tensor.grad_fn is not None:
                        self.store(entry, tensor.output_nr, tensor)
            with self.tracer.paused():
                self.tracer.places.tag()

    def _lending_weights(self, entry: Entry) -> ExitStack:
        with ExitStack() as undo:
            for module, holder, name, value in entry.borrowed if isinstance(entry, Call) else ():
                table = holder(module)
                undo.callback(table.__setitem__, name, table[name])
                table[name] = self.tensor_for(value)
            return undo.pop_all()

    def _prepare_backward(self, entry: Entry, args: Any, kwargs: Any) -> None:
        for watch in self.recording.snapshots:
            _ask_adapters(watch, backward_of_round=watch.counter.rounds)
        self._require_own_graph(tensors_in(args[0] if args else kwargs["tensors"]))
        if not self.recording.outside:  # another output's gradient may come back through it
            last = [e for e in self.recording.tape.entries if e.kind is Kind.BACKWARD][-1]
            kwargs["retain_graph"] = entry is not last

    def _rescaled(self, gradient: Tensor) -> Tensor:
        """A gradient that came back, as it would have at the replay's scale."""
        if self._scale and self.recording.log.scale and gradient.isfinite().all():
            return gradient * (self._scale / self.recording.log.scale)
        return gradient

    def _replayed(self, live: Tensor) -> Tensor | None:
        value = self.recording.tape.value_of(live)
        return None if value is None else self._values.get(value)

    def _name_state(self, entry: Entry) -> None:
        state = [
            v.tensor for _, v in leaves(entry.arguments, stop_at=Value) if isinstance(v, State)
        ]
        if not self.tracer.state:
            self.tracer.state.update(self._weights.names())
            for watch, snapshot in self.recording.snapshots.items():
                state += watch.state() + [b.tensor for b in (snapshot.buffers if snapshot else ())]
        for tensor in state:
            if (storage := storage_of(self.sandbox.stand_in(tensor))) is not None:
                self.tracer.state.setdefault(storage, self.sandbox.successor(tensor))

    def _require_own_graph(self, roots: list[Tensor]) -> None:
        """A closure may have led the replay into the live graph, which backward would free."""
        pending: list[Any] = [root.grad_fn for root in roots if root.grad_fn is not None]
        seen = set(pending)
        while pending:
            node = pending.pop()
            if hasattr(node, "variable"):
                self.sandbox.guard_leaf(node.variable)
            elif _torch.node_number(node) < self._first_node:
                raise Unavailable("its graph depends on a tensor that it did not compute again")
            parents = {parent for parent, _ in node.next_functions if parent is not None} - seen
            seen |= parents
            pending += parents


def _touches_gradients(entries: list[Entry]) -> bool:
    """Whether anything but a clip may, once there are some."""
    for entry in dropwhile(lambda entry: entry.kind is not Kind.BACKWARD, entries):
        values = (value for _, value in leaves(entry.arguments, stop_at=Value))
        kinds = (
            (GradientOf, State) if entry.after_backward and entry.kind is Kind.OP else GradientOf
        )
        uses_one = entry.kind is not Kind.CLIP and any(isinstance(value, kinds) for value in values)
        if uses_one or entry.kind is Kind.CLEAR:
            return True
    return False


def _together_of(recording: Recording) -> Together | None:
    return next(filter(None, (watch.together for watch in recording.snapshots)), None)


def _ask_adapters(watch: Watch, *, backward_of_round: int | None) -> None:
    for adapter in watch.adapters:
        if watch.model is not None and (
            why := adapter.obstacle(watch.model, backward_of_round=backward_of_round)
        ):
            raise Unavailable(why)


def _has_nan(arguments: Any) -> bool:
    return any(
        math.isnan(leaf) if isinstance(leaf, float) else not np.isfinite(leaf).all()
        for _, leaf in leaves(arguments)
        if isinstance(leaf, float) or (isinstance(leaf, np.ndarray) and leaf.dtype.kind in "fc")
    )


@contextmanager
def replaying(
    recording: Recording, scale: float | None = None, entries: list[Entry] | None = None
) -> Iterator[Replay]:
    """Raises Unavailable. Everything is as it was when the block ends.

    `entries` tells other ranks what will run. By default, that is all of forward.
    """
    models = {watch: watch.model for watch in recording.snapshots if watch.model is not None}
    for watch in models:
        _ask_adapters(watch, backward_of_round=None)
    if (together := _together_of(recording)) is not None:
        kinds = [entry.kind for entry in entries or recording.tape.entries]
        backward = entries is not None and Kind.BACKWARD in kinds
        together.begin(Course(backward, kinds.count(Kind.CALL), scale or 0))
    with traffic.stopped() as alone, warnings.catch_warnings(), Sandbox() as sandbox:
        if not alone:
            raise Unavailable("another thread is running a watched model")
        warnings.simplefilter("ignore")  # the user has had them once
        for watch in (watch for watch in models if not watch.closed):
            watch.refresh()  # modules that were added since the last sweep get their names
        random = recording.random_state(quick=False)
        ready = recording.ready_gradients
        has_room = ready is not None and park(*ready, sandbox)
        sandbox.isolate(models.values(), recording.snapshots.values(), random)
        replay = Replay(recording, sandbox, scale)
        replay.has_room_for_gradients = has_room
        sandbox.callback(replay.tracer.places.end)
        sandbox.callback(replay.errors.clear)  # their tracebacks hold the replay's tensors
        try:
            yield replay
        finally:
            for watch in models:
                recording.written.setdefault(watch, {}).update(_written_in(watch, replay))


def _written_in(watch: Watch, replay: Replay) -> Iterator[tuple[str, Tensor]]:
    copied = {id(tensor) for tensor, _ in replay.recording.buffers_before(watch)}
    for prefix, module in watch.named_modules():
        for name, tensor in replay.sandbox.written_in(module):
            if id(tensor) not in copied:
                yield f"{prefix}.{name}".lstrip("."), tensor
