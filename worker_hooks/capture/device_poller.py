"""The thread that asks devices how far they are. Any such call may block, so the flusher makes none."""

import threading
from collections.abc import Callable

from probe.worker_hooks.diagnostics import Diagnostics

INTERVAL_S = 0.25
LAST_TURN_S = 2.0


class DevicePoller:
    """A few times a second, it calls all that `add` has been given."""

    def __init__(self, diagnostics: Diagnostics) -> None:
        # The device has raised an error. The job meets that too, and it is no fault of probe's.
        self.has_failed = False
        self.is_stopping = False
        self._diagnostics = diagnostics
        self._polls: list[Callable[[], None]] = []
        self._due = threading.Event()
        self._thread = threading.Thread(target=self._run, name="probe-device-poller", daemon=True)

    def add(self, poll: Callable[[], None]) -> None:
        self._polls.append(poll)

    def start(self) -> None:
        self._thread.start()

    def wake(self) -> None:
        self._due.set()

    def stop(self) -> None:
        """After one more turn. A thread that is stuck in the device is left there."""
        self.is_stopping = True
        self.wake()
        if self._thread.is_alive():
            self._thread.join(LAST_TURN_S)

    def _run(self) -> None:
        is_last = False
        while not is_last:
            self._due.wait(INTERVAL_S)
            self._due.clear()
            is_last = self.is_stopping
            for poll in list(self._polls):
                try:
                    poll()
                except RuntimeError:
                    self.has_failed = True
                except Exception as error:
                    self._diagnostics.fail("the device's progress", error)
