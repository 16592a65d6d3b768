"""Records what decides a model's results besides its weights and data: settings, and the random state."""

from collections.abc import Callable
from typing import Any

from probe.storage import events
from probe.worker_hooks.calls import Call
from probe.worker_hooks.recorder import Recorder

MAX_CHANGES = 20


class RngAndFlags:
    def __init__(self, recorder: Recorder, settings: Callable[[], dict[str, Any]]) -> None:
        self._recorder, self._settings = recorder, settings
        self._journalled: list[dict[str, Any]] = []

    def before_model(self) -> dict[str, Any]:
        """Returns the random state."""
        settings = self._settings()
        if settings and settings not in self._journalled and len(self._journalled) < MAX_CHANGES:
            self._journalled.append(settings)
            self._recorder.journal.event(events.Settings(values=settings))
        return self._recorder.reader.random_state()

    def after_model(self, call: Call, before: dict[str, Any]) -> None:
        """A state is recorded only if the model has drawn from it."""
        recorder = self._recorder
        for name, state in recorder.reader.random_state().items():
            if name in before and recorder.writer.read(state)[1] != recorder.writer.read(before[name])[1]:
                site = recorder.policy.sites.get("random", call.site.name, call.site.module)._replace(is_saved=False)
                recorder.writer.put(call, "random_state", name, before[name], site)
