"""The state machine of a step. Hooks and adapters send it events, and only it changes a step.

    idle --call--> FORWARD --backward--> BACKWARD --update--> ENDED
                      ^                      |
                      +----- micro-batch ----+

Models that train in one loop share a step. However it ends, `_end` seals it. The verdict on it is
then read at once, or waits in the one queue until its records have arrived or the ranks next vote.

Each device's backward pass has a thread of its own. An update there takes the `turn` of each of its
runs, oldest first, and then the step's. Other updates take none: they may replay, or wait for
ranks.
"""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from itertools import islice
from operator import attrgetter, methodcaller
from typing import Generic, TypeVar

from nancheck._step.adapter import Adapter, ByHand
from nancheck._step.counter import StepCounter
from nancheck._step.queue import Queue
from nancheck._step.records import ModuleCall
from nancheck._step.state import (
    Ending,
    Gated,
    Outcome,
    Outsider,
    Progress,
    Reading,
    Run,
    Sealed,
    Stage,
    Step,
    Suspect,
    Update,
)

AnyStep = TypeVar("AnyStep", bound=Step)

# Evaluation with gradients on leaves calls that no backward will reach. This many are tolerated.
_MAX_ABANDONED = 8
# A GAN's generator output is used again after the discriminator's update, or after several.
_MAX_UPDATES_OUTLIVED = 8
_MAX_BY_HAND = 64  # micro-batches in a step with no optimizer, which may never update


class _Thread(threading.local):
    step: Step | None = None  # from a call with gradients to the end of its step
    update: Update | None = None


class Machine(Generic[AnyStep]):
    def __init__(
        self, new_step: Callable[[Run], AnyStep], start_reading: Callable[[Sealed], Reading]
    ) -> None:
        self._new_step, self._start_reading = new_step, start_reading
        self.thread = _Thread()
        self._queue = Queue(self._apply, self.hold, self.release)
        self.unread = self._queue.unread

    def open_step(self) -> AnyStep | None:
        """This thread's. Another thread may have ended it."""
        step = self.thread.step
        if step is not None and step.stage is Stage.ENDED:
            step = self.thread.step = None
        return step  # type: ignore[return-value]

    def steps_of(self, runs: Sequence[Run]) -> list[AnyStep]:
        """The open ones, whichever thread began them."""
        return list(filter(None, map(attrgetter("step"), runs)))

    # Calls of a model

    def call_begins(self, run: Run, *, training: bool, in_graph: bool = False) -> AnyStep:
        """A call without gradients may compute a target, so it joins a step that is in FORWARD."""
        update = self.thread.update
        if training and update and not (update.in_closure or update.adapter.is_running()):
            self.thread.update = None  # its optimizer raised, so it never reported its end
        if self.unread:
            self._queue.read_calls(wait=False)
        step, left_out = self.open_step(), 0
        if step is not None and step.calls:
            left_out = 0 if step.backwards else step.micro_batches_left()
            self._end_if_over(step)
            step = self.open_step()
        if step is None or not (training or (step.takes_targets() and not in_graph)):
            step = self._new_step(run)
            step.left_out = left_out
        if training:
            self.thread.step = step
        step.in_graph |= in_graph
        return step

    def model_joins(self, step: Step, run: Run, *, training: bool, share: float = 1.0) -> None:
        """Decide whether this step, or this call of a `share` of the model, is a sweep."""
        if run in step.runs:
            return
        if training and (run.is_trainable or run.counter.has_stepped):
            self.gradients_may_change(run)
            run.sweeping = run.sweep_asked or run.counter.next >= run.next_sweep
            run.prepare(sweep=run.sweeping)
            if run.sweeping:
                run.parts_left = [] if run.sweep_asked else run.spread_sweep()
            is_due = run.parts_left and run.parts_left[0][0] <= run.counter.next
            run.part = run.parts_left[0][1] if is_due else None
        elif run.step is None:
            run.part = None
            run.sweeping = _is_call_a_sweep(run)
            run.calls_to_sweep += run.every * run.sweeping - share
            run.prepare(sweep=run.sweeping)
        step.runs.append(run)

    def gradients_may_change(self, run: Run) -> None:
        """What the last step has left of them is settled first."""
        run.clear_stale_gradients()
        run.counter.notice_manual_step(run.parameters)

    def graph_is_built(self, step: Step, call: ModuleCall, losses: Sequence[Suspect] = ()) -> None:
        """A backward pass may follow this call."""
        step.calls.append(call)
        step.suspects += losses
        step.stage = Stage.FORWARD
        for run in step.runs:
            if (older := run.step) is not step and older is not None:
                run.older_steps.add(older)
            run.step = step

    def call_returns(self, step: Step, outputs: list[Suspect]) -> None:
        """It built no graph, so only its outputs can do harm."""
        step.suspects += outputs
        if not step.calls:
            self._end(step, Ending.CALL)
        elif step.log.table.is_on_host():
            self._end(step, Ending.PART, goes_on=True, stays=lambda suspect: suspect.is_loss)

    def needs_no_record(self, run: Run) -> bool:
        """Of a healthy call without gradients, if it is the next: it would join nothing."""
        return not (self.unread or run.step or self.open_step() or _is_call_a_sweep(run))

    def call_fails(self, step: Step) -> None:
        if not step.calls:
            self._end(step, Ending.GIVEN_UP if step.refused else Ending.UNJUDGED)

    def step_is_refused(self, step: Step) -> None:
        """The loop may catch the exception and go on with the step, or with the next one."""
        step.refused = True

    def _end_if_over(self, step: Step) -> None:
        """Steps that never reach an optimizer must still be judged, and must not pile up."""
        self._notice_cleared_gradients(step)
        if step.in_graph:  # which does not show whether a backward pass may still come
            if step.cleared or step.is_full(0.5):
                self.give_up(step)
            return
        before = step.abandoned
        while step.calls and step.calls[0].is_abandoned():
            step.calls.popleft()
            step.abandoned += 1
        step.evaluates |= step.abandoned > _MAX_ABANDONED // 2
        # Sharpness-aware training clears its first gradients, but only after using them.
        wasted = step.cleared and not step.weights_moved and not step.awaits_backward()
        endless = step.by_hand and (step.backwards >= _MAX_BY_HAND or step.is_heavy())
        if wasted or endless or step.refused or not step.calls or step.is_full():
            self.give_up(step)
        elif step.abandoned > before:
            if any(suspect.looked_at_after for suspect in step.suspects):
                self._end(step, Ending.PART, goes_on=True, stays=Suspect.may_be_a_metric)
            if step.abandoned >= _MAX_ABANDONED or step.is_heavy():
                step.forget_before(step.calls[0])
                step.abandoned = 0

    def _notice_cleared_gradients(self, step: Step) -> None:
        """Clearing all of them gives the step up. Clearing some may not."""
        if any(step.marks) and step.marks != [run.gradient_mark() for run in step.runs]:
            step.cleared |= not any(run.has_gradients() for run in step.runs)
            step.marks = []

    # Losses and backward passes

    def scalar_is_looked_at(self, step: Step, suspect: Suspect) -> None:
        if step.calls:
            step.suspects.append(suspect._replace(looked_at_after=step.calls[-1]))

    def outputs_are_used(self, step: Step, outputs: list[Suspect]) -> None:
        """By another optimizer's loss, so they matter even if this step is abandoned."""
        step.suspects += [output for output in outputs if output not in step.suspects]

    def loss_is_scaled(self, step: Step, losses: list[Suspect]) -> None:
        step.scaled = True
        if step.outside:
            step.scaled_losses = (step.scaled_losses or []) + losses
        else:
            step.suspects += losses

    def backward_begins(self, step: Step) -> list[Suspect] | None:
        """Return its losses, if they were seen before they were scaled."""
        self._notice_cleared_gradients(step)
        losses, step.scaled_losses = step.scaled_losses, None
        return losses

    def gradients_arrive(self, step: Step, losses: list[Suspect]) -> None:
        """They reached a model, so the scalars that were looked at before were only metrics."""
        while step.suspects and step.calls and step.suspects[-1].looked_at_after is step.calls[-1]:
            step.looked_at.append(step.suspects.pop())
        step.suspects += losses
        step.refused = False
        step.backwards += 1
        for run in step.runs:
            run.backwards += 1
            run.training_lines.update(map(attrgetter("line"), islice(reversed(step.calls), 8)))

    def backward_ends(self, step: Step, losses: list[Suspect], *, keeps_graph: bool) -> bool:
        """Return whether this dropped a step whose update the loop is about to write by hand."""
        with step.log.turn:
            if step.stage is Stage.ENDED:
                return False  # an optimizer stepped during backward
            self.gradients_arrive(step, losses)
            # First, since the marks are of the gradients of the optimizers that this finds.
            has_optimizer = any(map(methodcaller("expects_optimizer"), step.runs))
            step.marks = list(map(methodcaller("gradient_mark"), step.runs))
            if not keeps_graph:
                step.stage = Stage.BACKWARD
            if has_optimizer or step.scaled:
                return False
            step.may_overflow = any(map(step.is_scaled_by_hand, losses))
        return self._check_by_hand(step, keeps_graph or step.awaits_backward())

    def step_moves_here(self, step: Step) -> None:
        """Another thread ran its forward pass. This thread's own step has been left behind."""
        own, self.thread.step = self.open_step(), step
        if own is not None and own is not step and not own.backwards:
            self.give_up(own)

    # Updates

    def gradients_are_written(self, step: Step) -> None:
        if step.by_hand is Progress.CHECKED:
            step.by_hand = Progress.CHANGED

    def update_may_begin(self, step: Step) -> bool:
        """The loop is about to write to some other tensor. Return whether that must be held."""
        step.may_overflow = False
        return self._check_by_hand(step, False)

    def _check_by_hand(self, step: Step, outlives_error: bool) -> bool:
        """The loop's update may be out of sight, so each backward pass is taken for the last."""
        follows = step.by_hand is Progress.DROPPED and not step.cleared
        try:
            ending = Ending.UNDONE if follows else Ending.BACKWARD
            outcome = self._end_by_hand(step, ending, goes_on=True)
        except BaseException:
            self._end(step, Ending.UNJUDGED, goes_on=outlives_error)
            raise
        if not outcome.premature:
            step.by_hand = Progress.DROPPED if outcome.dropped else Progress.CHECKED
            step.marks, step.cleared = [run.gradient_mark() for run in step.runs], False
        elif not any(run.expects_optimizer() for run in step.runs):
            step.by_hand = Progress.CHANGED
        return outcome.dropped

    def weights_are_written(self, step: Step) -> None:
        """By the loop's own code, which is about to run."""
        if step.by_hand is not None and not step.awaits_backward():
            self.give_up(step)
        elif (
            step.by_hand is None
            and step.backwards
            and not any(run.counter.has_stepped for run in step.runs)
        ):
            self._end_by_hand(step, Ending.BY_HAND, goes_on=False)
        else:
            step.weights_moved = True

    def _end_by_hand(self, step: Step, ending: Ending, *, goes_on: bool) -> Outcome:
        numbers, outcome = step.numbers(), Outcome()
        adapter = ByHand([parameter for run in numbers for parameter in run.parameters()])
        try:
            outcome = self._end(step, ending, Update(adapter, [], numbers), goes_on=goes_on)
            if outcome.dropped:
                adapter.drop()
            return outcome
        finally:
            for run, number in numbers.items():
                if outcome.premature and run.expects_optimizer():
                    run.counter.forget_manual_steps()
                elif not outcome.premature:
                    run.counter.note_manual_update(run.parameters(), ending is Ending.BY_HAND)
                    _end_sweep(run, number)

    def update_begins(self, adapter: Adapter, runs: Sequence[Run], backward: int) -> Update | None:
        """None inside another update. `backward` numbers the pass that it runs in, or is -1."""
        outer = self.thread.update
        # One that raises never reports its end, and no call forgets it on a device's thread.
        if outer is not None and not outer.in_closure and outer.backward in (-1, backward):
            same = outer.adapter.optimizer is adapter.optimizer
            outer.depth += same
            if same or outer.numbers or self.open_step() is None:
                return None
        update = self.thread.update = Update(adapter, runs, {}, backward)
        return update

    def closure_runs(self, update: Update, running: bool) -> None:
        self.thread.update, update.in_closure = update, running

    def update_is_due(self, update: Update) -> None:
        """The gradients are final. With a closure, that happens after each of its evaluations."""
        try:
            if update.backward == -1:
                self._judge(update, self._step_for(update))
                return
            with _turns_of(update), (step := self._step_for(update)).log.turn:
                self._judge(update, step)
        except BaseException:
            self.update_fails()
            raise

    def _step_for(self, update: Update) -> Step:
        """The forward pass may have run on another thread, be running still, or not have run."""
        step = next(iter(self.steps_of(update.runs)), None)
        if step is None and ((step := self.open_step()) is None or step.calls):
            step = self._new_step(update.runs[0])
        for run in update.runs:
            if run not in step.runs:
                run.prepare(sweep=False)
                step.runs.append(run)
        return step

    def _judge(self, update: Update, step: Step) -> None:
        if step.log.gradients_seen and not (step.outside or step.backwards or step.updates):
            self.gradients_arrive(step, [])  # under reentrant checkpointing, at no output
        optimizer, fresh, runs = update.adapter.optimizer, step.backwards > 0, list(step.runs)
        for run, number in update.numbers.items():
            step.weights_moved |= run.updated_step == number
        step.weights_moved |= update.adapter.has_moved_weights
        for run in () if update.numbers else update.runs:
            update.numbers[run] = run.counter.attempt(optimizer, fresh)
        # Optimizers that share a backward pass are dropped together.
        follows = not fresh and any(run.was_dropped() for run in update.runs)
        for run in runs if fresh else ():
            run.dropped_round = None
        goes_on = step.updates < _MAX_UPDATES_OUTLIVED and step.awaits_backward()
        goes_on = goes_on and any(o is not optimizer for run in runs for o in run.optimizers())
        ending = Ending.UNDONE if update.dropped else Ending.UNJUDGED if follows else Ending.UPDATE
        outcome = self._end(step, ending, update, goes_on=goes_on)
        step.updates += 1
        for call in step.calls:
            call.is_outdated = call.got_gradient
        step.backwards, step.marks, step.cleared = 0, [], False
        if step.stage is Stage.BACKWARD:
            step.stage = Stage.FORWARD
        if follows or outcome.dropped:
            for run in runs if fresh else ():
                if run not in update.numbers and run.intervenes():
                    run.dropped_round = run.counter.rounds + 1  # its optimizer may be about to step
            self.drop(update)
        elif outcome.irreversible:
            for run, number in update.numbers.items():
                run.updated_step = number

    def outsider_is_spoiled(self, step: Step, outsider: Outsider) -> None:
        """It is judged with the step's own update, where the ranks vote."""
        step.outsider = step.outsider or outsider

    def drop(self, update: Update) -> None:
        if not update.dropped:
            update.dropped, update.after_drop = True, update.adapter.drop()

    def optimizer_returns(self, optimizer: object) -> Update | None:
        """Return the update that this completes. A subclass's step may call its parent's."""
        update = self.thread.update
        if update is None or update.adapter.optimizer is not optimizer:
            return None
        update.depth -= 1
        return None if update.depth else update

    def update_ends(self, update: Update) -> None:
        self.thread.update = None
        if update.backward == -1:
            self._finish(update)
        else:
            with _turns_of(update):
                self._finish(update)

    def _finish(self, update: Update) -> None:
        try:
            if update.gated is not None:
                self._catch_up(update, update.gated)
            if update.after_drop is not None:
                update.after_drop()
            if update.swept is not None and not update.dropped:
                sealed = Sealed(Ending.UPDATED, None, update.numbers, [], update.adapter)
                self._queue.submit(self._start_reading(sealed._replace(before=update.swept)))
        finally:
            for run, number in update.numbers.items():
                _end_sweep(run, number)

    def graph_is_replayed(self, run: Run, latch: Gated) -> None:
        """A CUDA graph, which may hold whole steps. `latch` is the verdict on them."""
        self.unread.append(latch)
        self._queue.read_updates(run, latch.round - latch.lag)

    def update_fails(self) -> None:
        self.thread.update = None

    # Whoever watches

    def count_with(self, run: Run, counter: StepCounter) -> None:
        run.counter = counter

    def ask_for_sweep(self, run: Run) -> None:
        run.sweep_asked = True

    def give_up(self, step: Step) -> None:
        """It will reach no update, so its gradients do no harm."""
        is_judged = step.by_hand is not None and step.stage is Stage.BACKWARD and not step.suspects
        self._end(step, Ending.UNJUDGED if is_judged else Ending.GIVEN_UP)

    def settle(self, run: Run) -> bool:
        """Read the verdicts that a lag has left unread. Return whether an update was held.

        This rank may be the only one to ask. If others must act with it, it only mends the buffers.
        """
        incidents = run.incidents
        try:
            return self._queue.read_updates(run, alone=True).dropped
        finally:
            if run.incidents > incidents and run.step is not None:
                self._end(run.step, Ending.UNJUDGED)  # an evaluation, on the held step's buffers

    def weights_are_loaded(self, run: Run) -> None:
        """The steps that are still unread ran on others, and must leave the new buffers alone."""
        for reading in list(self.unread):
            if reading.sealed.step is not None and run in reading.sealed.numbers:
                reading.sealed.step.is_superseded = True

    def read_calls(self) -> None:
        """Wait for the verdicts on calls without gradients."""
        self._queue.read_calls(wait=True)

    def read_updates(self, run: Run) -> None:
        """All that a lag has left unread, where every rank does."""
        self._queue.read_updates(run)

    def check_last(self, run: Run) -> None:
        self.read_updates(run)
        self.read_calls()
        if (step := self._step_with(run)) is not None and step.numbers().keys() == {run}:
            self.give_up(step)
        elif step is not None:  # other models go on with it
            self._end(step, Ending.PART, goes_on=True, stays=Suspect.may_be_a_metric)
        self._queue.submit(
            self._start_reading(Sealed(Ending.CLOSE, None, {run: run.counter.next}, []))
        )

    def close(self, run: Run) -> None:
        """The model is no longer watched, or no longer there."""
        run.closed = True
        for step in filter(None, [self._step_with(run), *run.older_steps]):
            if not step.numbers():
                self._end(step, Ending.UNJUDGED)
        self._queue.forget(lambda sealed: all(other.closed for other in sealed.numbers))

    def _step_with(self, run: Run) -> Step | None:
        """It may have only computed a target there."""
        step = run.step or self.open_step()
        return step if step is not None and run in step.runs else None

    # The way out

    def _end(
        self,
        step: Step,
        ending: Ending,
        update: Update | None = None,
        *,
        goes_on: bool = False,
        stays: Callable[[Suspect], bool] | None = None,
    ) -> Outcome:
        """Seal what the step has gathered, and get the verdict on it. May raise NonFiniteError.

        The step `goes_on` if its graph may still be used, with the suspects for which `stays`.
        """
        try:
            if ending is Ending.UNJUDGED:
                return Outcome()
            suspects, step.suspects = step.suspects, []
            if stays is not None:
                step.suspects = list(filter(stays, suspects))
                suspects = [suspect for suspect in suspects if not stays(suspect)]
            numbers, adapter = (
                (update.numbers, update.adapter) if update else (step.numbers(), None)
            )
            repeated = update is not None and update.judged
            sealed = Sealed(ending, step, numbers, suspects, adapter, step.backwards > 0, repeated)
            if stays is None and step.outsider is not None:
                sealed, step.outsider = sealed._replace(outsider=step.outsider), None
            reading = self._start_reading(sealed)
            outcome = self._queue.submit(reading)
            if outcome.premature:
                step.suspects, step.outsider, goes_on = suspects, sealed.outsider, True
            if update is not None:
                update.judged, update.swept = True, reading if outcome.swept else update.swept
                update.gated = reading if outcome.is_queued else None  # type: ignore[assignment]
            return outcome
        except BaseException:
            goes_on &= ending is not Ending.UPDATE  # the error jumps over the other optimizers
            raise
        finally:
            if not goes_on and step.stage is not Stage.ENDED:
                step.stage, step.log.open = Stage.ENDED, False
                for run in step.runs:
                    run.step = None if run.step is step else run.step
                self.release(step)

    def hold(self, step: Step) -> None:
        """Keep its notes past its end, until a matching `release`."""
        step.holders += 1

    def release(self, step: Step) -> None:
        step.holders -= 1
        if not step.holders:
            step.clear_notes()
            step.runs, step.calls, step.suspects, step.outsider = [], deque(), [], None

    def _catch_up(self, update: Update, gated: Gated) -> None:
        """The update has been queued, so the host may wait now, for a step that is `lag` old."""
        gated.gate.release()
        try:
            outcome = self._queue.read_updates(update.runs[0], gated.round - gated.lag)
            update.dropped = outcome.dropped
            update.swept = gated if outcome.swept and not gated.lag else update.swept
        finally:
            gated.gate.end(dropped=update.dropped)

    def _apply(self, sealed: Sealed, outcome: Outcome) -> Outcome:
        for run in sealed.numbers if outcome.replayed else ():
            run.counter.next += outcome.replayed
            run.counter.rounds += outcome.replayed
        for run in sealed.numbers if outcome.wants_sweep else ():
            run.sweep_asked = True
        for run in outcome.harmed:
            run.sweep_asked = run.had_trouble = True
            run.incidents += 1
            if outcome.dropped:
                run.dropped_round = run.counter.rounds
        if sealed.step is not None:
            sealed.step.reported |= outcome.let_through
        if outcome.error is None:
            return outcome
        try:
            raise outcome.error
        finally:
            del outcome  # or this frame and the error would keep each other alive


def _is_call_a_sweep(run: Run) -> bool:
    return run.calls_to_sweep <= 0 and not run.counter.has_stepped


def _turns_of(update: Update) -> ExitStack:
    turns = ExitStack()
    for run in update.runs:
        turns.enter_context(run.turn)
    return turns


def _end_sweep(run: Run, number: int) -> None:
    if run.parts_left and run.parts_left[0][1] is run.part:
        del run.parts_left[0]
    if run.sweeping:
        run.next_sweep = number + run.every - (number - run.start) % run.every
        if run.part is None:  # a part may have asked for a whole one
            run.sweep_asked, run.had_trouble = run.had_trouble, False
