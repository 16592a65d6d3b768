"""Records parameters and buffers."""

import contextlib
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from probe.worker_hooks.calls import FORWARD, Call, Site
from probe.worker_hooks.capture.module_registry import ModuleRegistry, Named
from probe.worker_hooks.recorder import Recorder

Parameter = tuple[Site, Any]


class Parameters:
    def __init__(self, recorder: Recorder, names: ModuleRegistry) -> None:
        self._recorder, self._names = recorder, names
        # Around reads during which nothing writes, so that a device may take many tensors at once.
        self.sharing_launches: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext
        self._introduced: weakref.WeakSet[Named] = weakref.WeakSet()

    def before_forward(self, named: Named) -> None:
        """Record a model as it is first met: it may never be updated."""
        model = named.model or named
        if model not in self._introduced and self._recorder.policy.is_active:
            self._introduced.add(model)
            call = self._begin("first sight", FORWARD)
            self.record(call, "initial", self._names.parameters(model))
            self.record(call, "buffer", self._names.buffers(model))

    def record(self, call: Call, role: str, parameters: Iterable[Parameter]) -> bool:
        """Returns whether all were finite."""
        put = self._recorder.writer.put
        with self.sharing_launches():
            return False not in [put(call, role, "", tensor, site) for site, tensor in parameters if site.is_selected]

    def record_results(self, call: Call, parameters: Iterable[Parameter]) -> None:
        if not self.record(call, "updated", parameters):
            self._recorder.batches.save()

    def _begin(self, name: str, phase: int, kind: str = "sweep") -> Call:
        recorder = self._recorder
        return recorder.writer.begin(recorder.policy.sites.get(kind, name), phase, recorder.clock.microbatch, 0)
