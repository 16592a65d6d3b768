"""Reads what Python's `faulthandler` writes when a signal ends a process."""

import re

from probe.storage.manifest import Ending
from probe.utils import frames

MAX_BYTES = 200_000
_SIGNALS = {
    "Segmentation fault": "SIGSEGV",
    "Aborted": "SIGABRT",
    "Bus error": "SIGBUS",
    "Floating point exception": "SIGFPE",
    "Floating-point exception": "SIGFPE",
    "Illegal instruction": "SIGILL",
}
_FATAL = re.compile(f"Fatal Python error: ({'|'.join(_SIGNALS)})")
_THREAD = re.compile(r"^(Current thread|Thread|Stack) .*\(most recent call first\):\n((?:  .*\n)*)", re.MULTILINE)
_FRAME = re.compile(r'  File "(.*)", line ([0-9]+) in (.*)')


def fatal_ending(log: str) -> Ending | None:
    """The death that the end of a log tells of."""
    *_, fatal = None, *_FATAL.finditer(log)
    return None if fatal is None else ending_by(_SIGNALS[fatal[1]], log[fatal.end() :])


def ending_by(signal: str, dump: str) -> Ending:
    """The stack is that of the thread which got the signal. If that was no thread of Python's, it is the main one's."""
    threads = _THREAD.findall(dump)
    lines = next((lines for kind, lines in threads if kind == "Current thread"), threads[-1][1] if threads else "")
    stack = [f"{path}:{line} in {function}" for path, line, function in _FRAME.findall(lines)]
    own = next(filter(frames.is_users, stack), None)
    return Ending(
        state="died",
        cause="terminated" if signal == "SIGTERM" else None,
        error=signal,
        signal=signal,
        source=own and frames.source_of(own),
        where=own and frames.function_of(own),
        traceback="\n".join(reversed(stack)) or None,
    )
