"""Finds where steps end from what the training does: forward, backward, update, or the user's word."""

import threading
import time
from collections.abc import Callable, Hashable

from probe.storage.journal.writer import Journal

# Fewer passes than this before the first backward are taken for set-up, such as a sanity check.
MIN_INFERENCE_STEPS = 16


class StepClock:
    """Some ends show only later, so a sequence number is set aside at each place that may turn out to be one."""

    def __init__(
        self, journal: Journal, first_step: int, on_step: Callable[[], None], fail: Callable[[str, Exception], None]
    ) -> None:
        self.step = first_step
        self.is_manual = False
        self.has_gradients = False
        self.is_held = False
        # An engine moves gradients away between microbatches, which is no discard.
        self.has_engine = False
        # They may wait for a device, and journal what it has measured of the step.
        self.before_commit: list[Callable[[], None]] = []
        self._journal = journal
        self._on_step, self._fail = on_step, fail
        self._committed_step = first_step
        self._has_work = False
        self._is_training = False
        self._passes: dict[Hashable, int] = {}
        self._models_seen: set[Hashable] = set()
        self._inference_ends: list[tuple[int, int]] = []
        self._inference_is_certain = False
        self._end_if_discarded: tuple[int, int] | None = None
        self._end_of_update: tuple[int, int] | None = None
        self._update_kind = "update"
        self._updated: set[Hashable] = set()
        self._expected: set[Hashable] = set()
        self._known: set[Hashable] = set()

    def expect(self, optimizer: Hashable) -> None:
        """A step stays open until each expected optimizer has had its turn."""
        if optimizer not in self._known:
            self._known.add(optimizer)
            self._expected.add(optimizer)

    def forget(self, optimizer: Hashable) -> None:
        self._known.discard(optimizer)
        self._expected.discard(optimizer)

    @property
    def has_optimizer(self) -> bool:
        return bool(self._known)

    def repeats_inference(self, model: Hashable) -> bool:
        return model in self._models_seen and not (self._is_training or self.is_manual or self._known)

    def forward(self, model: Hashable, *, with_gradients: bool) -> int:
        """A model is about to run. Returns the number of the microbatch."""
        if self.repeats_inference(model):
            self._inference_ends.append(self._mark())
            self._inference_is_certain |= len(self._inference_ends) >= MIN_INFERENCE_STEPS
            if self._inference_is_certain:
                self._commit_inference()
            passes = {} if self._inference_is_certain else dict(self._passes)
            self._begin(self.step + 1)
            self._passes.update(passes)
        if self.has_gradients and self._end_if_discarded is None:
            self._end_if_discarded = self._mark()
        self._has_work = True
        self._models_seen.add(model)
        microbatch = self._passes.get(model, 0)
        self._passes[model] = microbatch + with_gradients
        return microbatch

    def backward(self) -> None:
        self._start_training()
        self.has_gradients = self._has_work = True
        self._end_if_discarded = None

    def discard(self) -> None:
        """The gradients of the last backward pass are gone, and no update used them."""
        if not self.is_manual and not self._updated and not self.has_engine:
            self._end("discard", self._end_if_discarded)

    def before_update(self, optimizer: Hashable) -> None:
        self._start_training()
        if optimizer in self._updated and not self.is_manual and not (self.is_held and not self.has_gradients):
            self._expected &= self._updated
            self._end(self._update_kind, self._end_of_update)
        self._known.add(optimizer)
        self._expected.add(optimizer)

    def is_last_update(self, optimizer: Hashable) -> bool:
        return self._expected <= self._updated | {optimizer}

    def after_update(self, optimizer: Hashable, *, skipped: bool, may_end: bool = True) -> None:
        self._update_kind = "skip" if skipped and (not self._updated or self._update_kind == "skip") else "update"
        self._updated.add(optimizer)
        self._has_work, self.has_gradients = True, False
        self._end_of_update = self._mark()
        if may_end and not self.is_held and self._expected <= self._updated and not self.is_manual:
            self._end(self._update_kind, self._end_of_update)

    def hold(self) -> None:
        """Until `release`, all updates are parts of one."""
        self.is_held = True

    def release(self, *, has_advanced: bool) -> None:
        self.is_held = False
        if self._updated and self._expected <= self._updated and not self.is_manual:
            self._end(self._update_kind)
        elif has_advanced and not self._updated and not self.is_manual:
            self._end("skip")

    def skip(self) -> None:
        """A loss scaler has kept the optimizer from being called."""
        self._end("skip")

    def update_by_hand(self) -> None:
        if not self.is_manual:
            self._end("update")

    def user_step(self) -> None:
        # The first call usually follows an update that has just ended the step by itself.
        already_ended = not self.is_manual and self._is_training and not self._has_work
        self._start_training()
        self.is_manual = True
        if not already_ended:
            self._end(self._update_kind if self._updated else "discard" if self.has_gradients else "user")

    def commit_so_far(self, *, is_urgent: bool = True) -> None:
        """Let readers see the open step. Its end can then no longer be placed before this moment."""
        if not self._inference_ends:
            self._journal.commit(self._journal.next_seq(), self.step, self.step, is_urgent=is_urgent)

    def settle(self, *, is_urgent: bool = True) -> None:
        """Take the passes that may be inference steps as such, for lack of time to find out."""
        self._commit_inference()
        self.commit_so_far(is_urgent=is_urgent)

    def close(self) -> None:
        self._commit_inference()
        if self._updated and not self.is_manual:
            self._end(self._update_kind, self._end_of_update)
        self._end("exit")

    def _start_training(self) -> None:
        if not self._is_training:
            self._is_training = True
            if self._inference_ends:
                self._inference_ends.clear()
                self.step = self._committed_step
                self._on_step()

    def _mark(self) -> tuple[int, int]:
        return self._journal.next_seq(), time.time_ns()

    def _commit_inference(self) -> None:
        ends, self._inference_ends = self._inference_ends, []
        for mark in ends:
            self._commit("inference", mark)

    def fetch(self) -> None:
        """Only the thread that trains may wait: the watching thread must still report a device that is stuck."""
        for action in self.before_commit if not threading.current_thread().name.startswith("probe-") else ():
            try:
                action()
            except Exception as error:
                self._fail("a step on the device", error)

    def _commit(self, ended_by: str, mark: tuple[int, int]) -> None:
        self.fetch()
        step = self._committed_step
        self._committed_step += 1
        self._journal.end_step(mark[0], step, time_ns=mark[1], ended_by=ended_by)

    def _end(self, ended_by: str, mark: tuple[int, int] | None = None) -> None:
        self._commit(ended_by, mark or self._mark())
        self._begin(self._committed_step)

    def _begin(self, step: int) -> None:
        self.step = step
        self.has_gradients = self._has_work = False
        self._end_if_discarded = self._end_of_update = None
        self._passes.clear()
        self._models_seen.clear()
        self._updated.clear()
        self._on_step()
