"""Finds where steps end from what the training does: forward passes, backward passes, updates and `probe.step`."""

import functools
import threading
import time
from collections.abc import Callable, Hashable
from typing import Concatenate, NamedTuple, ParamSpec

from probe.storage.journal.writer import Journal
from probe.storage.signals import SIGNALS
from probe.worker_hooks.coverage import Coverage
from probe.worker_hooks.diagnostics import Diagnostics
from probe.worker_hooks.threads import Threads

P = ParamSpec("P")

# Fewer passes than this before the first backward are taken for set-up, such as a sanity check.
MIN_INFERENCE_STEPS = 16


class _Mark(NamedTuple):
    """A moment at which a step may turn out to have ended."""

    seq: int
    time_ns: int


def _on_stepping_thread(
    method: Callable[Concatenate["StepClock", P], None],
) -> Callable[Concatenate["StepClock", P], None]:
    """On any other thread the method does nothing. The lock is for the moment at which that role moves."""

    @functools.wraps(method)
    def guarded(clock: "StepClock", /, *args: P.args, **kwargs: P.kwargs) -> None:
        if clock._threads.is_stepping:
            with clock._step_lock:
                method(clock, *args, **kwargs)

    return guarded


class StepClock:
    """Numbers the steps and microbatches, and writes the table `steps`.

    Some ends show only later, so a sequence number is set aside at each moment that may turn out to be one.
    `commit_so_far`, `commit_now` and `close` never wait for a device, so the background thread may call them.
    """

    def __init__(
        self, journal: Journal, coverage: Coverage, diagnostics: Diagnostics, threads: Threads, first_step: int
    ) -> None:
        self.step = first_step
        self.microbatch = 0
        # The job has called `probe.step`, and steps end only there.
        self.is_manual = False
        self.has_gradients = False
        self.is_held = False
        # In any step so far.
        self.has_applied_update = False
        self._journal = journal
        self._coverage = coverage
        self._diagnostics = diagnostics
        self._threads = threads
        # The first may be held while the device is waited for, so the background thread takes only the second.
        self._step_lock = threading.RLock()
        self._commit_lock = threading.RLock()
        self._step_listeners: list[Callable[[], None]] = []
        self._fetchers: list[Callable[[], None]] = []
        # The first step that has no row yet. `step` is ahead of it while passes may yet turn out to be inference.
        self._uncommitted_step = first_step
        self._last_early_commit = -1
        self._has_engine = False
        # The loop itself does as an engine does.
        self.moves_gradients = False
        self._deferred_discards: list[_Mark] = []
        self.has_work = False
        self._is_training = False
        self._num_passes: dict[Hashable, int] = {}
        self._models_seen: set[Hashable] = set()
        self._inference_ends: list[_Mark] = []
        self._inference_is_certain = False
        self._end_if_discarded: _Mark | None = None
        self._end_of_update: _Mark | None = None
        self._update_kind = "update"
        # Optimizers: all that are known, those that a step waits for, and those that have run in this step.
        self._known: set[Hashable] = set()
        self._expected: set[Hashable] = set()
        self._updated: set[Hashable] = set()
        # The expected ones that have not. There may be one optimizer for each parameter, so it is kept up to date.
        self._awaited: set[Hashable] = set()

    def on_step_begin(self, listener: Callable[[], None]) -> None:
        """Call `listener` whenever a step has begun, after the listeners that were added before it."""
        self._step_listeners.append(listener)

    def before_step_end(self, fetcher: Callable[[], None]) -> None:
        """Call `fetcher` on the training thread. It may wait for a device, and journal what that has measured."""
        self._fetchers.append(fetcher)

    def expect(self, optimizer: Hashable) -> None:
        """A step stays open until each expected optimizer has had its turn."""
        if optimizer not in self._known:
            self._known.add(optimizer)
            self._expected.add(optimizer)
            self._awaited.add(optimizer)

    def forget(self, optimizer: Hashable) -> None:
        """The optimizer is gone, or has been replaced."""
        self._known.discard(optimizer)
        self._expected.discard(optimizer)
        self._awaited.discard(optimizer)

    def note_engine(self) -> None:
        """An engine such as DeepSpeed moves gradients away between microbatches, which is no discard."""
        self._has_engine = True

    @property
    def has_optimizer(self) -> bool:
        return bool(self._known)

    @property
    def is_training(self) -> bool:
        """Whether a backward pass or an update has been seen, or `probe.step`."""
        return self._is_training

    @property
    def may_have_ended(self) -> bool:
        """Whether a model has run since the last backward pass. A discard then ends the step before that."""
        return self._end_if_discarded is not None

    def repeats_inference(self, model: Hashable) -> bool:
        """Whether a call of the model now would be its second one, in a job that shows no sign of training."""
        if self._is_training or self.is_manual or self._known:
            return False
        return model in self._models_seen

    @_on_stepping_thread
    def forward(self, model: Hashable, *, with_gradients: bool) -> None:
        """A model is about to run."""
        if self.repeats_inference(model):
            self._begin_inference_step()
        if self.has_gradients and self._end_if_discarded is None:
            self._end_if_discarded = self._mark()
        self.has_work = True
        self._models_seen.add(model)
        self.microbatch = self._num_passes.get(model, 0)
        if with_gradients:
            self._num_passes[model] = self.microbatch + 1

    @_on_stepping_thread
    def backward(self) -> None:
        """A backward pass that accumulates gradients is about to run."""
        self._start_training()
        self.has_gradients = True
        self.has_work = True
        self._end_if_discarded = None

    @_on_stepping_thread
    def discard(self) -> None:
        """The gradients of the last backward pass are gone, and no update used them."""
        if self._may_discard:
            self._end("discard", self._end_if_discarded)

    @_on_stepping_thread
    def defer_discard(self) -> None:
        """As `discard`, unless `note_moved_gradients` follows. The step's number stays as it is until then."""
        if self._may_discard:
            with self._commit_lock:
                self._deferred_discards.append(self._end_if_discarded or self._mark())
            self.has_gradients = False
            self._end_if_discarded = None

    def commit_discards(self) -> None:
        """Those that were deferred did end their steps. It never waits for a device."""
        with self._commit_lock:
            ends, self._deferred_discards = self._deferred_discards, []
            for mark in ends:
                self._commit("discard", mark)
                self.step = self._uncommitted_step

    def note_moved_gradients(self) -> None:
        """The gradients that seemed discarded were microbatches, which the loop adds up in buffers of its own."""
        self.moves_gradients = True
        with self._commit_lock:
            self._deferred_discards.clear()

    @property
    def _may_discard(self) -> bool:
        return not (self.is_manual or self._updated or self._has_engine or self.moves_gradients)

    @_on_stepping_thread
    def before_update(self, optimizer: Hashable) -> None:
        """An optimizer is about to run. If it has already, the step ended with the last update."""
        self._start_training()
        continues_update = self.is_held and not self.has_gradients
        if optimizer in self._updated and not self.is_manual and not continues_update:
            self._expected &= self._updated
            self._end(self._update_kind, self._end_of_update)
        self._known.add(optimizer)
        self._expected.add(optimizer)
        if optimizer not in self._updated:
            self._awaited.add(optimizer)

    def is_last_update(self, optimizer: Hashable) -> bool:
        """Whether the step waits for no other optimizer."""
        return not self._awaited or self._awaited == {optimizer}

    @_on_stepping_thread
    def after_update(self, optimizer: Hashable, *, skipped: bool, may_end: bool = True) -> None:
        """An optimizer has run, or was skipped. A step counts as skipped only if all of its updates were."""
        has_applied_one = bool(self._updated) and self._update_kind == "update"
        if skipped and not has_applied_one:
            self._update_kind = "skip"
        else:
            self._update_kind = "update"
        self.has_applied_update |= not skipped
        self._updated.add(optimizer)
        self._awaited.discard(optimizer)
        self.has_work = True
        self.has_gradients = False
        self._end_of_update = self._mark()
        if may_end and not self.is_held and not self.is_manual and not self._awaited:
            self._end(self._update_kind, self._end_of_update)

    @_on_stepping_thread
    def after_drop(self, optimizer: Hashable) -> None:
        """An engine has thrown this optimizer's gradients away, and no loss scaler explains that."""
        is_first = not self._updated or self._update_kind == "discard"
        self.after_update(optimizer, skipped=True, may_end=False)
        if is_first:
            self._update_kind = "discard"

    @_on_stepping_thread
    def hold(self) -> None:
        """Until `release`, all updates are parts of one."""
        self.is_held = True

    @_on_stepping_thread
    def release(self, *, has_advanced: bool) -> None:
        """`has_advanced` tells whether the engine has counted a step, with or without an update."""
        self.is_held = False
        if self.is_manual:
            return
        if self._updated and not self._awaited:
            self._end(self._update_kind)
        elif has_advanced and not self._updated:
            self._end("skip")

    @_on_stepping_thread
    def skip(self) -> None:
        """A loss scaler has kept the optimizer from being called."""
        self._end("skip")

    @_on_stepping_thread
    def manual_update(self) -> None:
        """The weights have changed without an optimizer."""
        if not self.is_manual:
            self._end("update")

    def user_step(self) -> None:
        """The job has called `probe.step`. A thread that trains aside can't end the stepping thread's step."""
        if not self._threads.trains_aside:
            with self._step_lock:
                self._end_by_user()

    def _end_by_user(self) -> None:
        # The first call usually follows an update that has just ended the step by itself.
        has_already_ended = not self.is_manual and self._is_training and not self.has_work
        self._start_training()
        self.is_manual = True
        if has_already_ended:
            return
        if self._updated:
            self._end(self._update_kind)
        elif self.has_gradients:
            self._end("discard")
        else:
            self._end("user")

    def fetch(self, seq: int | None = None) -> None:
        """Journal what devices have measured, up to `seq` or now. This may wait, so it is for the training thread."""
        for fetcher in self._fetchers:
            try:
                fetcher()
            except Exception as error:
                self._coverage.miss(SIGNALS, seq)
                self._diagnostics.fail("a step on the device", error)

    def commit_so_far(self, *, is_urgent: bool = True) -> None:
        """Let readers see the open step. Its end can then no longer be placed before this moment."""
        with self._commit_lock:
            self.commit_discards()
            if not self._inference_ends:
                step = self._uncommitted_step
                self._last_early_commit = self._journal.next_seq()
                self._journal.commit(self._last_early_commit, step, step, is_urgent=is_urgent)

    def commit_now(self, *, is_urgent: bool = True) -> None:
        """As `commit_so_far`, and take passes that may be inference steps as such, for lack of time to find out."""
        self._commit_inference(may_wait=False)
        self.commit_so_far(is_urgent=is_urgent)

    def close(self) -> None:
        """End the last step. Nobody is told of it."""
        self._step_listeners.clear()
        self._fetchers.clear()
        self._commit_inference(may_wait=False)
        if self._updated and not self.is_manual:
            self._end(self._update_kind, self._end_of_update)
        self._end("exit")

    def _begin_inference_step(self) -> None:
        self._inference_ends.append(self._mark())
        if len(self._inference_ends) >= MIN_INFERENCE_STEPS:
            self._inference_is_certain = True
        if self._inference_is_certain:
            self._commit_inference(may_wait=True)
            self._begin(self.step + 1)
            return
        # The passes so far may yet turn out to be microbatches of one step.
        num_passes = dict(self._num_passes)
        self._begin(self.step + 1)
        self._num_passes.update(num_passes)

    def _start_training(self) -> None:
        if self._is_training:
            return
        self._is_training = True
        if self._inference_ends:
            self._inference_ends.clear()
            self._announce(self._uncommitted_step)

    def _mark(self) -> _Mark:
        return _Mark(self._journal.next_seq(), time.time_ns())

    def _commit_inference(self, *, may_wait: bool) -> None:
        ends, self._inference_ends = self._inference_ends, []
        for mark in ends:
            if may_wait:
                self.fetch(mark.seq)
            self._commit("inference", mark)

    def _commit(self, ended_by: str, mark: _Mark) -> None:
        with self._commit_lock:
            if mark.seq < self._last_early_commit:
                # The first rows of the next step have been committed as part of this one.
                self._coverage.miss(SIGNALS)
            step = self._uncommitted_step
            self._uncommitted_step += 1
            self._coverage.end_step(mark.seq, step)
            self._journal.end_step(mark.seq, step, time_ns=mark.time_ns, ended_by=ended_by)

    def _end(self, ended_by: str, mark: _Mark | None = None) -> None:
        mark = mark or self._mark()
        self.commit_discards()
        self.fetch(mark.seq)
        self._commit(ended_by, mark)
        self._begin(self._uncommitted_step)

    def _begin(self, step: int) -> None:
        self.has_gradients = False
        self.has_work = False
        self._end_if_discarded = None
        self._end_of_update = None
        self._num_passes.clear()
        self._models_seen.clear()
        self._updated.clear()
        self._awaited = self._expected.copy()
        self._announce(step)

    def _announce(self, step: int) -> None:
        self.step = step
        self.microbatch = 0
        for listener in self._step_listeners:
            listener()
