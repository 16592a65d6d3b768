"""Saturation mode: an NPU clamps what overflows, and only a sticky flag tells. The job's loss scaler reads it too.

The flag is taken and cleared at each record, which places an overflow between two records. It is handed back, by an
overflow made on purpose, before code outside the model can look. All that is queued on the device, and the host waits
once a step.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from probe.storage import events
from probe.worker_hooks.recorder import Recorder

MAX_WAITING = 4096
# Once values have saturated, most later calls overflow too.
MAX_EVENTS_PER_STEP = 64


class Register(Protocol):
    """A status is a float32 tensor on the device, of one element that is 0 or 1."""

    def get(self) -> Any: ...

    def clear(self) -> None: ...

    def overflow_if(self, status: Any) -> None: ...

    def fetch(self, statuses: list[Any]) -> list[float]: ...

    def unobserved(self) -> contextlib.AbstractContextManager[object]: ...


class OverflowFlag:
    def __init__(self, recorder: Recorder, register: Register, is_in_backward: Callable[[], bool]) -> None:
        self._recorder, self._register, self._is_in_backward = recorder, register, is_in_backward
        # What we have taken and not handed back, and what we have handed back since the last look.
        self._owed: Any = None
        self._lent: Any = None
        self._waiting: list[tuple[int, Any]] = []
        self._num_events = 0
        self._is_looking = False
        self._lock = threading.RLock()
        recorder.clock.before_step_end(self._end_step)
        recorder.on_pass_end(self.hand_back)

    @contextlib.contextmanager
    def shielded(self) -> Iterator[None]:
        """Around probe's own operators: what they raise is thrown away."""
        with self._lock:
            if self._is_looking:
                yield
                return
            self._is_looking = True
            try:
                self._take()
                yield
            finally:
                self._register.clear()
                self._is_looking = False
                if self._recorder.context.module is None and not self._is_in_backward():
                    self.hand_back()
            if len(self._waiting) >= MAX_WAITING:
                self._journal()

    def hand_back(self) -> None:
        with self._lock:
            if self._owed is not None and not self._is_looking:
                self._lent, self._owed = self._owed, None
                with self._register.unobserved():
                    self._register.overflow_if(self._lent)

    def _take(self) -> None:
        status = self._register.get()
        fresh = status if self._lent is None else status * (1 - self._lent)
        self._owed, self._lent = status if self._owed is None else status.maximum(self._owed), None
        if self._recorder.policy.is_active:
            self._waiting.append((self._recorder.journal.next_seq(), fresh))

    def _end_step(self) -> None:
        self._journal()
        self._num_events = 0

    def _journal(self) -> None:
        with self._lock, self._register.unobserved():
            waiting, self._waiting = self._waiting, []
            raised = self._register.fetch([status for _, status in waiting]) if waiting else []
        for (seq, _), is_raised in zip(waiting, raised, strict=True):
            if is_raised and self._num_events < MAX_EVENTS_PER_STEP:
                self._num_events += 1
                self._recorder.journal.event(events.Saturated(), seq)
