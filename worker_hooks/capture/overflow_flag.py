"""Saturation mode: an NPU clamps what overflows, and only a sticky flag tells. The job's loss scaler reads it too.

The flag is read and cleared at each record, which places an overflow between two records. It is restored, by an
overflow made on purpose, before code outside the model can read it. All that is queued on the device, and the host
waits once a step.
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
    """A device's overflow flag. A status is a float32 tensor on the device, of one element that is 0 or 1."""

    def get(self) -> Any: ...

    def clear(self) -> None: ...

    def overflow_if(self, status: Any) -> None: ...

    def fetch(self, statuses: list[Any]) -> list[float]: ...

    def unobserved(self) -> contextlib.AbstractContextManager[object]: ...


class OverflowFlag:
    """Journals where the flag was raised, and leaves it for the job as the job would have found it without probe."""

    def __init__(self, recorder: Recorder, register: Register, is_in_backward: Callable[[], bool]) -> None:
        self._recorder = recorder
        self._register = register
        self._is_in_backward = is_in_backward
        # The status that has been cleared and not restored yet.
        self._cleared: Any = None
        # The status that has been restored since the last read. It is no new overflow.
        self._restored: Any = None
        # Each read's `seq`, and its status on the device.
        self._waiting: list[tuple[int, Any]] = []
        self._num_events = 0
        self._is_shielded = False
        self._lock = threading.RLock()
        recorder.clock.before_step_end(self._end_step)
        recorder.on_pass_end(self.restore)

    @contextlib.contextmanager
    def preserving_overflow_flag(self) -> Iterator[None]:
        """Around probe's own operators: an overflow of theirs is thrown away."""
        with self._lock:
            if self._is_shielded:
                yield
                return
            self._is_shielded = True
            try:
                self._read()
                yield
            finally:
                self._register.clear()
                self._is_shielded = False
                if self._recorder.context.module is None and not self._is_in_backward():
                    self.restore()
            if len(self._waiting) >= MAX_WAITING:
                self._journal()

    def restore(self) -> None:
        """Raise the flag again, if it was raised when it was cleared."""
        with self._lock:
            if self._cleared is not None and not self._is_shielded:
                self._restored = self._cleared
                self._cleared = None
                with self._register.unobserved():
                    self._register.overflow_if(self._restored)

    def _read(self) -> None:
        status = self._register.get()
        new_status = status
        if self._restored is not None:
            new_status = status * (1 - self._restored)
        if self._cleared is not None:
            status = status.maximum(self._cleared)
        self._cleared = status
        self._restored = None
        if self._recorder.policy.is_active:
            self._waiting.append((self._recorder.journal.next_seq(), new_status))

    def _end_step(self) -> None:
        self._journal()
        self._num_events = 0

    def _journal(self) -> None:
        with self._lock, self._register.unobserved():
            waiting, self._waiting = self._waiting, []
            if not waiting:
                return
            raised = self._register.fetch([status for _, status in waiting])
        for (seq, _), is_raised in zip(waiting, raised, strict=True):
            if is_raised and self._num_events < MAX_EVENTS_PER_STEP:
                self._num_events += 1
                self._recorder.journal.event(events.Saturated(), seq)
