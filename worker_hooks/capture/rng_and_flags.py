"""Records what decides a model's results besides its weights and data: settings, and the random state."""

from collections.abc import Callable
from typing import Any

from probe.storage import events
from probe.worker_hooks.calls import Call
from probe.worker_hooks.capture.module_registry import ModuleEntry
from probe.worker_hooks.capture.reseeding import ReseedingObserver
from probe.worker_hooks.kernels.statistics import Statistics
from probe.worker_hooks.recorder import Recorder

MAX_CHANGES = 20


class RngAndFlags:
    """Runs around each call of a whole model. `settings` gives the framework's flags that change numerical results."""

    def __init__(self, recorder: Recorder, settings: Callable[[], dict[str, Any]]) -> None:
        self._recorder = recorder
        self._settings = settings
        self._journalled: list[dict[str, Any]] = []
        recorder.loop.subscribe("on_training_pass", ReseedingObserver(recorder.observations).on_training_pass)

    def before_model(self) -> dict[str, Any]:
        """Journal the settings if they are new. Returns the random state, for `after_model`."""
        settings = self._settings()
        if settings and settings not in self._journalled and len(self._journalled) < MAX_CHANGES:
            self._journalled.append(settings)
            self._recorder.journal.event(events.Settings(values=settings))
        return self._recorder.reader.random_state()

    def after_model(self, entry: ModuleEntry, call: Call, before: dict[str, Any], *, is_training: bool) -> None:
        """A state is recorded only if the model has drawn from it."""
        recorder = self._recorder
        summaries = []
        has_drawn = False
        for name, state in recorder.reader.random_state().items():
            if name not in before:
                continue
            _, summary_after = recorder.writer.read(state)
            _, summary_before = recorder.writer.read(before[name])
            summaries.append(summary_before)
            if summary_after != summary_before:
                has_drawn = True
                site = recorder.policy.sites.get("random", call.site.name, call.site.module)
                recorder.writer.put(call, "random_state", name, before[name], site._replace(is_saved=False))
        if is_training:
            state_hash = hash(tuple(Statistics.unpack(summary).hash for summary in summaries))
            recorder.loop.tell("on_training_pass", entry, recorder.clock.step, state_hash, has_drawn)
