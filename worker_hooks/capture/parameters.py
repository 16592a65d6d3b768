"""Records parameters and buffers."""

import contextlib
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from probe.storage import events
from probe.worker_hooks.calls import FORWARD, Call, Site
from probe.worker_hooks.capture.cheap_tier import MAX_BUFFER_NUMEL, numel
from probe.worker_hooks.capture.module_registry import Location, ModuleEntry, ModuleRegistry
from probe.worker_hooks.recorder import Recorder

# A parameter or buffer, with its site.
Parameter = tuple[Site, Any]


class Parameters:
    """Records a model's tensors at its first call and after updates. An adapter's subclass may add their gradients."""

    def __init__(self, recorder: Recorder, registry: ModuleRegistry) -> None:
        self._recorder = recorder
        self._registry = registry
        # Around reads during which nothing writes, so that a device may take many tensors at once.
        self.sharing_launches: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
        # They get a gradient and are in no optimizer, so as a rule they are copies of master weights.
        self.working_copies: list[Location] = []
        # The last step in which weights are known to have been written outside an optimizer.
        self.written_at: int | None = None
        self._recorded_models: weakref.WeakSet[ModuleEntry] = weakref.WeakSet()
        self._models_trained_aside: weakref.WeakSet[ModuleEntry] = weakref.WeakSet()

    def before_forward(self, entry: ModuleEntry) -> None:
        """Record a model's parameters and buffers at its first call, since it may never be updated."""
        model = entry.model or entry
        if self._recorder.capture.level == "auto":
            self._registry.survey(model)
        if model in self._recorded_models or not self._recorder.policy.is_active:
            return
        if model.ownership.owner is self._recorder.threads.current:
            self._recorded_models.add(model)
            call = self._begin("first sight", FORWARD)
            self.record(call, "initial", self._registry.parameters(model))
            self.record(call, "buffer", self._registry.buffers(model))

    def note_training(self, models: list[ModuleEntry]) -> None:
        """This thread is about to run a backward pass or an update of these models."""
        self._registry.note_training(models)
        threads = self._recorder.threads
        if not threads.is_stepping and not threads.is_lone_process:
            for model in models:
                self._exempt_from_comparison(model)

    def _exempt_from_comparison(self, model: ModuleEntry) -> None:
        """Its updates fall into other steps on each rank, so equal replicas would seem to differ."""
        if model in self._models_trained_aside:
            return
        self._models_trained_aside.add(model)
        tensors = [*self._registry.parameters(model), *self._registry.buffers(model)]
        names = tuple(site.name for site, _ in tensors)
        self._recorder.journal.event(events.ReplicaDeclaration((), (), names, by="another thread"))
        message = f"{model.site.name} is trained on another thread than the one that ends the steps"
        self._recorder.diagnostics.warn("threads", f"{message}, so its weights are not compared across ranks")

    @property
    def takes_turns(self) -> bool:
        """Whether this step reads only a share of the tensors that rest, as level `auto` does while all is well."""
        return self._recorder.policy.is_cheap_tier and not self._recorder.triggers.has_fired

    def with_state_due(self, parameters: Sequence[Parameter]) -> Sequence[Parameter]:
        """Those whose optimizer state this step reads."""
        if not self.takes_turns:
            return parameters
        self._recorder.coverage.miss(("optimizer_state",))
        return self._recorder.cheap_tier.in_turn(parameters)

    def due_parameters(self) -> Iterable[Parameter]:
        """Of this thread's models, those that this step reads even if no optimizer has them."""
        if not self.takes_turns:
            return self._registry.parameters()
        in_turn = self._recorder.cheap_tier.in_turn(self._registry.members())
        due = {site.number: (site, tensor) for site, tensor in self._registry.tensors_of(in_turn, "parameters")}
        for location in self.working_copies:
            tensor = self._registry.parameter_at(location)
            if tensor is not None and location.entry.ownership.owner is self._recorder.threads.current:
                due[location.site.number] = (location.site, tensor)
        return due.values()

    def record_buffers(self, call: Call) -> None:
        """Of this thread's models."""
        if not self.takes_turns:
            self.record(call, "buffer", self._registry.buffers())
            return
        holders = [holder for model in self._registry.own_models() for holder in model.buffer_holders]
        small = []
        large = []
        for site, buffer in self._registry.tensors_of(holders, "buffers"):
            if numel(buffer) > MAX_BUFFER_NUMEL:
                large.append((site, buffer))
            else:
                small.append((site, buffer))
        if large:
            self._recorder.coverage.miss(("buffers",))
        self.record(call, "buffer", [*small, *self._recorder.cheap_tier.in_turn(large)])

    def record(self, call: Call, role: str, parameters: Iterable[Parameter]) -> bool:
        """Record the selected ones. Returns whether all were finite."""
        put = self._recorder.writer.put
        with self.sharing_launches():
            finite = [put(call, role, "", tensor, site) for site, tensor in parameters if site.is_selected]
        return False not in finite

    def record_results(self, call: Call, parameters: Iterable[Parameter]) -> None:
        """Record parameters after an update. If one is not finite, save the batches that were kept."""
        if not self.record(call, "updated", parameters):
            self._recorder.batches.save()

    def _begin(self, name: str, phase: int, kind: str = "sweep") -> Call:
        recorder = self._recorder
        site = recorder.policy.sites.get(kind, name)
        return recorder.writer.begin(site, phase, recorder.clock.microbatch, 0)
