"""What every framework's training loop has: calls of a model, backward passes, and steps that the user ends."""

import abc
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

from probe.worker_hooks.calls import BACKWARD, Call
from probe.worker_hooks.capture.module_registry import ModuleEntry, ModuleRegistry
from probe.worker_hooks.capture.parameters import Parameters
from probe.worker_hooks.kernels.statistics import is_finite
from probe.worker_hooks.recorder import Recorder


class _Forwarded(threading.local):
    """The models that this thread has run with gradients since its last backward pass."""

    def __init__(self) -> None:
        self.models: weakref.WeakSet[ModuleEntry] = weakref.WeakSet()


class TrainingLoop(abc.ABC):
    """Tells the step clock what the training code does. An adapter's subclass hooks its framework's backward pass."""

    def __init__(
        self, recorder: Recorder, registry: ModuleRegistry, parameters: Parameters, is_grad_enabled: Callable[[], bool]
    ) -> None:
        self._recorder = recorder
        self._registry = registry
        self._parameters = parameters
        self._clock = recorder.clock
        self._threads = recorder.threads
        self._is_grad_enabled = is_grad_enabled
        self._forwarded = _Forwarded()
        # In this step.
        self._num_backwards = 0
        recorder.clock.on_step_begin(self._reset)

    def before_forward(self, entry: ModuleEntry) -> None:
        """A model is called, outside any other module."""
        model = entry.model or entry
        with_gradients = self._is_grad_enabled()
        self._threads.note_call(model.ownership)
        if with_gradients:
            self._forwarded.models.add(model)
        if self._threads.is_stepping:
            self._count_pass(entry, with_gradients)
            self._recorder.timer.end_gap()
        self._parameters.before_forward(entry)

    def user_step(self) -> None:
        """`probe.step()`. Gradients with no optimizer mean that the user's own code has updated the parameters."""
        if self._may_have_updated_by_hand():
            self._registry.look_for_optimizers()
        # The search may just have found one.
        if self._may_have_updated_by_hand():
            self._record_manual_update()
            self._clock.after_update(None, skipped=False, may_end=False)
        self._clock.user_step()

    def finish(self) -> None:
        """The recording is about to end."""
        self._threads.inherit(model.ownership for model in self._registry.models)
        if self._threads.is_stepping:
            self._end_step_if_over()
        self._clock.commit_discards()
        if self._num_backwards > 1 and not self._recorder.journal.has_ended_step:
            self._warn_of_unseen_updates()

    @abc.abstractmethod
    def _end_step_if_over(self) -> None:
        """End the step, if it has come to an end that no hook was told of."""

    @abc.abstractmethod
    def _record_manual_update(self) -> None:
        """Record an update that the user has made without an optimizer."""

    def _count_pass(self, entry: ModuleEntry, with_gradients: bool) -> None:
        self._end_step_if_over()
        if self._clock.repeats_inference(entry):
            self._registry.look_for_optimizers()
            # Another thread's optimizer has yet to begin, and this one only prepares its data.
            if self._registry.optimizers and not self._threads.is_attached and self._clock.repeats_inference(entry):
                return
        self._clock.forward(entry, with_gradients=with_gradients)

    def _may_have_updated_by_hand(self) -> bool:
        return self._threads.is_stepping and self._clock.has_gradients and not self._clock.has_optimizer

    def _claim_forwarded_models(self) -> list[ModuleEntry]:
        """A backward pass is about to write their gradients. A frozen model may serve several threads."""
        forwarded = self._forwarded.models
        trained = []
        while forwarded:
            model = forwarded.pop()
            is_claimed = self._threads.current in model.ownership.trainers
            if is_claimed or any(parameter.requires_grad for _, parameter in self._registry.parameters(model)):
                trained.append(model)
        self._parameters.note_training(trained)
        return trained

    def _begin_backward(self, is_training: bool) -> Call:
        recorder = self._recorder
        site = recorder.policy.sites.get("backward", "backward" if is_training else "autograd.grad")
        if not recorder.policy.is_active:
            if is_training:
                recorder.coverage.miss(("loss",))
            return Call(-1, site, BACKWARD, recorder.clock.microbatch, 0)
        stack = recorder.stacks.number(sys._getframe())
        return recorder.writer.begin(site, BACKWARD, recorder.clock.microbatch, stack)

    def _record_backward_root(self, call: Call, is_training: bool, index: int, scalar: Any) -> None:
        """Record a value that a backward pass starts from."""
        role = "loss" if is_training else "input"
        _, packed = self._recorder.writer.record(call, role, str(index), scalar).stats
        if self._threads.is_stepping:
            self._recorder.spikes.note(role, call.seq, packed)
        if not is_finite(packed):
            self._recorder.batches.save()

    def _warn_of_unseen_updates(self) -> None:
        problem = f"{self._num_backwards} backward passes ran and no update was seen, so they count as one step"
        advice = "If the job does update, call probe.step() after each update"
        self._recorder.diagnostics.warn("updates", f"{problem}. {advice}")

    def _reset(self) -> None:
        self._num_backwards = 0
