"""Records parameters and buffers."""

import contextlib
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from probe.worker_hooks.calls import FORWARD, Call, Site
from probe.worker_hooks.capture.module_registry import ModuleEntry, ModuleRegistry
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
        self._recorded_models: weakref.WeakSet[ModuleEntry] = weakref.WeakSet()

    def before_forward(self, entry: ModuleEntry) -> None:
        """Record a model's parameters and buffers at its first call, since it may never be updated."""
        model = entry.model or entry
        if model not in self._recorded_models and self._recorder.policy.is_active:
            self._recorded_models.add(model)
            call = self._begin("first sight", FORWARD)
            self.record(call, "initial", self._registry.parameters(model))
            self.record(call, "buffer", self._registry.buffers(model))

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
