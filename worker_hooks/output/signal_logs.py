"""Has `faulthandler` write a stack when a signal ends the process. Its handlers are C, and pass the signal on."""

import faulthandler
import os
import re
import signal
import weakref
from pathlib import Path
from typing import BinaryIO

_FATAL_SIGNALS = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL)


class TerminationLog:
    """When one rank fails, torchrun ends the others with SIGTERM. A stack in this file tells them from the culprit."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._path = path
        self._file: BinaryIO | None = path.open("wb")
        faulthandler.register(signal.SIGTERM, self._file, all_threads=False, chain=True)
        os.register_at_fork(after_in_child=self._unregister)

    def remove(self) -> None:
        """The rank has ended by itself."""
        self._unregister()
        self._path.unlink(missing_ok=True)

    def _unregister(self) -> None:
        # Unregistering would undo a handler that the job has set since.
        if self._file is not None and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            faulthandler.unregister(signal.SIGTERM)
            self._file.close()
        self._file = None


class _Target:
    """Only `faulthandler` holds it, so it goes when the job gives that another file, or disables it."""

    def __init__(self, file: BinaryIO) -> None:
        self.fileno = file.fileno
        self.flush = file.flush


class FatalErrorLog:
    """For a fault in native code, and a watchdog's abort. If the process dies and this file is empty, it was killed."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._path = path
        self._pid = os.getpid()
        file = path.open("wb")
        target = _Target(file)
        faulthandler.enable(target, all_threads=True)
        self._release = weakref.finalize(target, self._close, file)
        self._release.atexit = False
        os.register_at_fork(after_in_child=self.remove)

    def remove(self) -> None:
        if self._release.alive:
            faulthandler.disable()

    def _close(self, file: BinaryIO) -> None:
        file.close()
        if os.getpid() == self._pid:
            self._path.unlink(missing_ok=True)


def are_fatal_signals_free() -> bool:
    """A runtime such as the JVM handles some as a matter of course, and Python does not know of its handlers."""
    try:
        caught = re.search(r"SigCgt:\s*(\w+)", Path("/proc/self/status").read_text(errors="replace"))
    except OSError:
        return False
    return caught is not None and not any(int(caught[1], 16) >> (number - 1) & 1 for number in _FATAL_SIGNALS)
