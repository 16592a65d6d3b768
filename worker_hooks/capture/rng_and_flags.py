"""Records what decides a model's results besides its weights and data: settings, and the random state."""

from collections.abc import Callable
from typing import Any

from probe.storage import events
from probe.worker_hooks.calls import Call
from probe.worker_hooks.recorder import Recorder

MAX_CHANGES = 20


class RngAndFlags:
    """Runs around each call of a whole model. `settings` gives the framework's flags that change numerical results."""

    def __init__(self, recorder: Recorder, settings: Callable[[], dict[str, Any]]) -> None:
        self._recorder = recorder
        self._settings = settings
        self._journalled: list[dict[str, Any]] = []

    def before_model(self) -> dict[str, Any]:
        """Journal the settings if they are new. Returns the random state, for `after_model`."""
        settings = self._settings()
        if settings and settings not in self._journalled and len(self._journalled) < MAX_CHANGES:
            self._journalled.append(settings)
            self._recorder.journal.event(events.Settings(values=settings))
        return self._recorder.reader.random_state()

    def after_model(self, call: Call, before: dict[str, Any]) -> None:
        """A state is recorded only if the model has drawn from it."""
        recorder = self._recorder
        for name, state in recorder.reader.random_state().items():
            if name not in before:
                continue
            _, summary_after = recorder.writer.read(state)
            _, summary_before = recorder.writer.read(before[name])
            if summary_after != summary_before:
                site = recorder.policy.sites.get("random", call.site.name, call.site.module)
                recorder.writer.put(call, "random_state", name, before[name], site._replace(is_saved=False))
