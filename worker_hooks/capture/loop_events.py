"""Shows what the training loop does to the observers that look for silent errors."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from probe.worker_hooks.calls import CallContext
from probe.worker_hooks.capture.observations import Observations
from probe.worker_hooks.diagnostics import Diagnostics
from probe.worker_hooks.policy import Policy
from probe.worker_hooks.threads import Threads

_TOPIC = "the signs of silent errors"


class LoopEvents:
    """An event is the name of an observer's method. Only the stepping thread's events count, while it may read."""

    def __init__(
        self,
        policy: Policy,
        threads: Threads,
        context: CallContext,
        diagnostics: Diagnostics,
        observations: Observations,
    ) -> None:
        self._policy = policy
        self._threads = threads
        self._context = context
        self._diagnostics = diagnostics
        self._observations = observations
        self._handlers: dict[str, list[Callable[..., None]]] = defaultdict(list)
        self._has_gap = False

    def subscribe(self, event: str, handler: Callable[..., None]) -> None:
        self._handlers[event].append(handler)

    def tell(self, event: str, *args: Any) -> None:
        policy = self._policy
        if not policy.is_on or not self._threads.is_stepping or self._context.is_isolated:
            return
        if policy.is_active:
            self._has_gap = False
            self._call(event, args)
            self.poll()
        else:
            self.note_gap()

    def note_gap(self) -> None:
        """An event goes untold."""
        if not self._has_gap and self._threads.is_stepping:
            self._has_gap = True
            self._call("on_gap", ())

    def poll(self) -> None:
        """Judge the readings that have arrived."""
        try:
            self._observations.poll()
        except Exception as error:
            self._diagnostics.fail(_TOPIC, error)

    def _call(self, event: str, args: tuple[Any, ...]) -> None:
        for handler in self._handlers[event]:
            try:
                handler(*args)
            except Exception as error:
                self._diagnostics.fail(_TOPIC, error)
                # It would fail in every step, and the brake would then give up records that matter more.
                self._handlers[event] = [other for other in self._handlers[event] if other is not handler]
