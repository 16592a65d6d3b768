"""Tells a loop that moves each microbatch's gradients into buffers of its own from one that discards them."""

from typing import Any

from probe.worker_hooks.capture.observations import Reading, cosine
from probe.worker_hooks.kernels.statistics import Statistics
from probe.worker_hooks.recorder import Recorder

# Clipping and unscaling keep a gradient's direction, but for rounding.
MIN_SAME_COSINE = 0.999
MAX_DEFERRED = 256


class MovedGradients:
    """Both loops clear `.grad` between two backward passes. The first update shows which kind this is.

    Until then, the ends of the steps that may have been discarded are set aside.
    """

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._clock = recorder.clock
        capture = recorder.capture
        # With `steps`, what is read depends on the step's number, so that can't wait.
        self.is_undecided = recorder.policy.reads_values and capture.steps == type(capture.steps).parse(None)
        self._stack: int | None = None
        self._last: Reading | None = None
        self._num_deferred = 0

    def before_backward(self, stack: int) -> None:
        """Microbatches come from one line, and a warm-up pass from another."""
        if self._num_deferred and stack != self._stack:
            self._num_deferred = 0
            self._clock.commit_discards()
        self._stack = stack

    def after_backward(self, gradient: Any) -> None:
        """`gradient` is that of one parameter, the same each time."""
        if self._num_deferred and self._recorder.policy.is_active:
            self._last = self._recorder.observations.read(gradient)

    def on_cleared(self) -> None:
        """The last backward pass's gradients are gone, before any update."""
        recorder = self._recorder
        if recorder.triggers.has_fired or not recorder.policy.is_active or self._num_deferred >= MAX_DEFERRED:
            self.is_undecided = self._num_deferred < MAX_DEFERRED
            self._num_deferred = 0
            self._clock.discard()
            return
        self._num_deferred += 1
        self._clock.defer_discard()

    def before_first_update(self, gradient: Any) -> None:
        """`gradient` is what that parameter has now. This is the only time that it may wait for a device."""
        self.is_undecided = False
        if self._num_deferred and self._last is not None and self._clock.has_gradients and self._is_merged(gradient):
            self._clock.note_moved_gradients()
        else:
            self._clock.commit_discards()

    def _is_merged(self, gradient: Any) -> bool:
        if gradient is None:
            return True
        _, packed = self._recorder.reader.read_now(gradient)
        applied = Statistics.unpack(packed)
        last = self._last and self._last.statistics
        if not last or not last.norm > 0 or not applied.norm > 0:
            return False
        return cosine(last.sketch, applied.sketch) < MIN_SAME_COSINE
