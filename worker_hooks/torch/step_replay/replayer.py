"""Looks once a step whether something has gone wrong, and if so has it replayed."""

import contextlib
import itertools
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch.optim import Optimizer

from probe.worker_hooks.calls import Call
from probe.worker_hooks.capture.module_registry import ModuleEntry
from probe.worker_hooks.capture.parameters import Parameter
from probe.worker_hooks.capture.spike_trigger import Leap
from probe.worker_hooks.capture.triggers import Trigger
from probe.worker_hooks.recorder import Recorder
from probe.worker_hooks.torch import compat
from probe.worker_hooks.torch.module_registry import TorchModuleRegistry
from probe.worker_hooks.torch.reader import TorchReader
from probe.worker_hooks.torch.step_replay import peers, reporting
from probe.worker_hooks.torch.step_replay.kept_passes import KeptPass, KeptPasses, RandomState
from probe.worker_hooks.torch.step_replay.line_tracer import LineTracer
from probe.worker_hooks.torch.step_replay.loss_graph import LossGraphs
from probe.worker_hooks.torch.step_replay.model_replay import ModelReplay
from probe.worker_hooks.torch.step_replay.origins import Inspector, Origin
from probe.worker_hooks.torch.step_replay.saved_activations import saved_activations
from probe.worker_hooks.torch.step_replay.search import MAX_UNSUSPECTED_PASSES, Result, Search, reason_for
from probe.worker_hooks.torch.step_replay.spike_samples import Outliers, find_outliers
from probe.worker_hooks.torch.step_replay.update_replay import replay_update
from probe.worker_hooks.torch.zero3 import Partitions

T = TypeVar("T")

# A rank may save up this many replays, and earns one in every so many steps.
MAX_REPLAYS = 4
STEPS_PER_REPLAY = 1000

# A process may be recorded more than once, with one process group and the same step numbers.
_numbers = itertools.count()


class Replayer:
    """The training hooks tell it of backward passes and updates. With `replay=False` it only fires the triggers."""

    def __init__(self, recorder: Recorder, registry: TorchModuleRegistry, reader: TorchReader) -> None:
        self._recorder = recorder
        self._registry = registry
        self._devices = reader.devices
        self._inspector = Inspector(reader)
        self._lines = LineTracer(recorder.stacks)
        self._loss_graphs = LossGraphs(self._lines)
        self.passes = KeptPasses(recorder, registry, reader, self._lines, self._read_saved)
        # Of the wrapper around each module's call, by whose frames a replay tells the module that it is in.
        self.wrapper_code: Any = None
        self._replays_left: float = MAX_REPLAYS
        # Counted apart, since a model's output may hold a harmless NaN at every step.
        self._saved_reads_left: float = MAX_REPLAYS
        # A non-finite gradient has been applied, so the next steps would only show the same again.
        self._is_damaged = False
        # A backward pass has run since the last look.
        self.has_unseen_gradients = False
        self._has_late_records = False
        self._spoilt_sites: set[int] = set()
        self._updated_models: weakref.WeakSet[ModuleEntry] = weakref.WeakSet()
        self._number = next(_numbers)
        if recorder.policy.has_triggers:
            recorder.clock.before_step_end(self._before_step_end)

    @property
    def is_due(self) -> bool:
        """Whether this thread may look at the step now."""
        recorder = self._recorder
        if not recorder.policy.has_triggers or not recorder.policy.is_active or not recorder.threads.is_stepping:
            return False
        return recorder.context.module is None and not compat.is_in_backward()

    def before_backward(self, roots: Any, *, keeps_nodes: bool) -> None:
        """Without `keeps_nodes`, the pass builds a graph or is compiled, and its nodes must be left alone."""
        self._lines.stop()
        if not self.is_due:
            return
        self.has_unseen_gradients = self._has_late_records = True
        models = self.passes.own_nodes()
        if models and keeps_nodes:
            self.passes.note_used(self._loss_graphs.watch(roots, models))

    def after_backward(self) -> None:
        if self._recorder.threads.is_stepping:
            self._loss_graphs.end_backward()

    def before_unseen_update(self, *, unless: Callable[[], bool]) -> None:
        """A backward pass has ended, and the weights may change before any other hook runs. `unless` may be slow."""
        if not self.is_due:
            return
        self._await_records()
        if self._recorder.triggers.has_noted and not unless():
            self._look(is_applied=False, is_scaled=self._may_have_own_scaler())
            self.passes.release([kept for kept in self.passes.all() if kept.has_backward])
            self._loss_graphs.clear()

    def before_update(self, call: Call, models: list[ModuleEntry], *, loss_scale: Callable[[], float] | None) -> None:
        """The gradients have been recorded. `loss_scale` is given if a scaler skips the update."""
        if not self.is_due:
            return
        # At a scale of 1, it is no longer the scale that is to blame.
        is_routine = loss_scale is not None and loss_scale() > 1
        trigger = self._look(is_applied=True, is_scaled=is_routine, is_final=True)
        if loss_scale is not None:
            self._recorder.spikes.forget()
            if not self._recorder.clock.has_applied_update:
                self._recorder.policy.ask_for_detail(1)
            return
        self._is_damaged = trigger is not None and trigger.has_bad_gradients
        names = frozenset(model.site.name for model in models)
        if not self._updated_models.issuperset(models):
            self._updated_models.update(models)
            self._recorder.spikes.restart((call.site.name, names))
        leap = self._recorder.spikes.assess((call.site.name, names))
        if leap is not None and trigger is None:
            self._explain_spike(leap)
        self.passes.release([kept for kept in self.passes.all() if self._model_name(kept) in names])

    def before_discard(self) -> None:
        """Gradients are about to be cleared, and no update has used them."""
        if self.is_due:
            self._look(is_applied=False, is_scaled=self._may_have_own_scaler())

    def after_update(
        self, call: Call, optimizer: Optimizer, parameters: list[Parameter], partitions: Partitions
    ) -> None:
        """Its results have been recorded. On a device they come too late to be replayed."""
        recorder = self._recorder
        if not self.is_due or recorder.triggers.has_fired:
            return
        spoilt = {record.site: record for record in recorder.triggers.spoilt_by_update(call.seq)}
        if not spoilt or self._was_spoilt(set(spoilt)):
            return
        recorder.triggers.fire()
        site, parameter = next(
            (site, parameter)
            for own_site, parameter in parameters
            for site, _ in partitions.split(own_site, parameter, parameter)
            if site.number in spoilt
        )
        if not self._may_replay():
            return

        def search() -> Result:
            try:
                origin = replay_update(self._inspector, optimizer, parameter)
            except Exception as error:
                origin = Origin("failed", "optimizer", reason=reason_for(error))
            origin.module = site.name
            return Result(origin, None)

        origin, _ = self._isolated(search)
        reporting.report(recorder, origin, None, spoilt[site.number].seq, saves_batch=False)

    def close(self) -> None:
        self._lines.stop()
        self._loss_graphs.end_backward()
        self._loss_graphs.clear()
        self.passes.release(self.passes.all())

    def _read_saved(self, kept: KeptPass, outputs: list[Any]) -> None:
        """The backward pass is about to free the only trace of a fault that may never come again."""
        if self._is_damaged or self._saved_reads_left < 1 or not compat.num_compiled_graphs():
            return
        if any(earlier.broken_saved for earlier in self.passes.all()):
            return
        self._saved_reads_left -= 1
        with compat.unobserved():
            for slot, tensor in saved_activations(outputs, kept.nodes.start).items():
                kept.broken_saved[slot] = self._inspector.values(tensor).is_damaged

    def _was_spoilt(self, sites: set[int]) -> bool:
        """Some parameters hold infinities on purpose."""
        is_known = sites <= self._spoilt_sites
        self._spoilt_sites.update(sites)
        return is_known

    @compat.hidden_from_modes
    def _before_step_end(self) -> None:
        if not self._recorder.threads.is_stepping:
            return
        self._lines.stop()
        if self.is_due:
            self._look(is_applied=False, is_scaled=self._may_have_own_scaler())
        else:
            self._recorder.triggers.forget()
        # A step's end may be placed before a forward pass that has already run.
        survivors = self._next_steps_passes()
        self.passes.release([kept for kept in self.passes.all() if kept not in survivors])
        for kept in survivors:
            kept.has_outlived_a_step = True
        self.passes.has_evicted = False
        self._loss_graphs.clear()
        self._recorder.spikes.forget()
        self._replays_left = min(self._replays_left + 1 / STEPS_PER_REPLAY, MAX_REPLAYS)
        self._saved_reads_left = min(self._saved_reads_left + 1 / STEPS_PER_REPLAY, MAX_REPLAYS)

    def _next_steps_passes(self) -> list[KeptPass]:
        """Those after the last backward pass, in a step whose gradients were not applied."""
        if not self._recorder.clock.has_gradients:
            return []
        survivors: list[KeptPass] = []
        for kept in reversed(self.passes.all()):
            if kept.has_backward or kept.has_outlived_a_step:
                break
            survivors.append(kept)
        return survivors if len(survivors) < len(self.passes.by_seq) else []

    def _may_have_own_scaler(self) -> bool:
        """A loop that drops float16 gradients is taken to scale its loss."""
        return self._recorder.triggers.has_float16_gradient or any(
            torch.float16 in kept.autocast.values() for kept in self.passes.all()
        )

    def _look(self, *, is_applied: bool, is_scaled: bool, is_final: bool = False) -> Trigger | None:
        """With `is_final`, no pass so far belongs to the next step."""
        recorder = self._recorder
        self._await_records()
        self.has_unseen_gradients = False
        if not recorder.triggers.has_noted:
            return None
        later = [] if is_final else self._next_steps_passes()
        passes = [kept for kept in self.passes.all() if kept not in later]
        has_fired = recorder.triggers.has_fired
        trigger = recorder.triggers.assess(
            is_applied=is_applied,
            is_scaled=is_scaled,
            unused_calls={kept.call.seq for kept in passes if not kept.has_backward},
            until_call=min((kept.call.seq for kept in later), default=sys.maxsize),
        )
        if trigger is not None and not has_fired and not self._is_damaged and self._may_replay():
            try:
                self._replay(trigger, passes)
            except Exception as error:
                recorder.diagnostics.fail("a replay", error)
        return trigger

    def _await_records(self) -> None:
        """This is the one wait for the device in a step."""
        if self._has_late_records:
            self._has_late_records = False
            self._devices.start_copy()
            self._devices.collect(wait=True)

    def _may_replay(self) -> bool:
        if not self._recorder.policy.replays or self._replays_left < 1:
            return False
        self._replays_left -= 1
        return True

    def _replay(self, trigger: Trigger, passes: list[KeptPass]) -> None:
        recorder = self._recorder
        others = peers.Peers(f"{self._number}-{recorder.clock.step}")

        def join_peers() -> None:
            recorder.context.replay_gate = others.gate

        origin = None
        try:
            search = Search(trigger, passes, self._inspector, self._prepare, join_peers)
            origin, kept = self._isolated(lambda: search.run(self._loss_graphs.graphs))
        finally:
            others.leave(has_found_origin=origin is not None and origin.is_made_here)
        if origin.cause == "hardware" and self.passes.has_evicted:
            origin = Origin("finite", origin.part, reason="not all microbatches were kept")
        # A rank that has only been handed the value has no batch worth saving.
        is_own = kept is not None and any(record.call in kept.seqs for record in trigger.records)
        saves_batch = origin.is_made_here or is_own or trigger.has_bad_loss
        reporting.report(recorder, origin, kept, trigger.records[0].seq, saves_batch=saves_batch)

    def _explain_spike(self, leap: Leap) -> None:
        recorder = self._recorder
        recorder.triggers.fire()
        trained = [kept for kept in self.passes.all() if kept.has_backward]
        # The pass before the highest loss comes first.
        trained.sort(key=lambda kept: (kept.call.seq > leap.backward_call, -kept.call.seq))
        # A NaN that follows must still find a replay left.
        if not trained or self._replays_left < 2 or not self._may_replay():
            reporting.report_spike(recorder, leap, None, "this step was not replayed")
            return

        def search() -> tuple[KeptPass, Outliers | str | None]:
            try:
                for kept in trained[: 1 if leap.metric == "loss" else MAX_UNSUSPECTED_PASSES]:
                    if outliers := find_outliers(self._inspector, kept, self._prepare):
                        return kept, outliers
            except peers.NeedsPeersError:
                return trained[0], "the model's forward pass communicates"
            except Exception as error:
                return trained[0], reason_for(error)
            return trained[0], None

        reporting.report_spike(recorder, leap, *self._isolated(search))

    def _prepare(self, kept: KeptPass) -> ModelReplay:
        return ModelReplay(self._recorder, self._registry, self._inspector, self.wrapper_code, kept)

    def _isolated(self, work: Callable[[], T]) -> T:
        """Outside of the job's modes and of any compiled region."""
        with self._unnoticed():
            return compat.outside_compiled_code(work)()

    @contextlib.contextmanager
    def _unnoticed(self) -> Iterator[None]:
        recorder = self._recorder
        context = recorder.context
        self._lines.stop()
        # If the replay kills the process, the step's records are safe.
        recorder.journal.flush()
        random_state = RandomState.around(recorder.reader.random_state())
        context.is_isolated = True
        context.replay_gate = peers.refuse
        try:
            with compat.without_modes(), torch.inference_mode(False):
                yield
        finally:
            context.is_isolated = False
            context.replay_gate = None
            random_state.restore()
            recorder.brake.forget_samples()

    def _model_name(self, kept: KeptPass) -> str | None:
        entry = self._registry.known.get(id(kept.module()))
        return (entry.model or entry).site.name if entry else None
