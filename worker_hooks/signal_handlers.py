"""Holds the job's signal handlers back until the main thread has left probe's code.

Python runs a handler between any two instructions. Inside a hook, it would find gradients and dispatch turned off, and
its exception would leave our work half done, or be taken for a failure of ours.
"""

import _signal  # type: ignore[import-not-found]
import _thread
import ctypes
import dis
import functools
import threading
import time
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

from probe.worker_hooks.own_code import calls_the_job, innermost_own_frame
from probe.worker_hooks.patches import Patches

# After this long the handler runs wherever the thread is.
MAX_DELAY_S = 1.0
# More than a `struct sigaction` takes on any platform.
_ACTION_BYTES = 512
_RAISING_OPCODES = (dis.opmap["RAISE_VARARGS"], dis.opmap["RERAISE"])

_set_handler = _signal.signal
_get_handler = _signal.getsignal


class DeferredHandler:
    """Stands in for one of the job's handlers."""

    def __init__(self, handler: Callable[..., Any], handlers: "SignalHandlers") -> None:
        self.handler = handler
        self._handlers = handlers
        self._first_held_at_s: float | None = None

    @calls_the_job
    def __call__(self, number: Any, frame: FrameType | None) -> Any:
        if self.must_wait(frame):
            # An event loop must not hear of the signal twice.
            wakeup_fd = _signal.set_wakeup_fd(-1)
            repeat = functools.partial(_thread.interrupt_main, number)
            restore = functools.partial(_signal.set_wakeup_fd, wakeup_fd)
            # Python looks for signals after each call that it makes itself, and would then come straight back here.
            return [*map(functools.partial.__call__, (repeat, restore))]
        return self.handler(number, frame)

    def must_wait(self, frame: FrameType | None) -> bool:
        """Whether the signal has come inside probe's code, and has not been held for too long."""
        if self._handlers.is_deferring and innermost_own_frame(frame) is not None:
            now_s = time.monotonic()
            if self._first_held_at_s is None:
                self._first_held_at_s = now_s
            if now_s - self._first_held_at_s < MAX_DELAY_S:
                return True
        self._first_held_at_s = None
        return False


class SignalHandlers:
    """Wraps the handlers that are set, and those that will be. The module `signal` still shows the job its own."""

    def __init__(self) -> None:
        self.is_deferring = False
        self._patches = Patches()

    def install(self) -> None:
        @functools.wraps(_set_handler)
        def signal(number: int, handler: Any, /) -> Any:
            return _unwrap(_set_handler(number, self._wrap(handler)))

        @functools.wraps(_get_handler)
        def getsignal(number: int, /) -> Any:
            return _unwrap(_get_handler(number))

        self._patches.replace(_signal, "signal", signal)
        self._patches.replace(_signal, "getsignal", getsignal)
        _exchange_handlers(self._wrap)
        self.is_deferring = True

    def uninstall(self) -> None:
        self.is_deferring = False
        self._patches.undo()
        _exchange_handlers(_unwrap)

    def _wrap(self, handler: Any) -> Any:
        if callable(handler):
            return DeferredHandler(_unwrap(handler), self)
        return handler


def is_interruption(error: BaseException) -> bool:
    """Whether an exception has come from outside the code that it came out of, and so is the job's to handle."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return any(map(_is_handler, frames)) or _was_sent_by_thread(error)


def _is_handler(frame: FrameType) -> bool:
    """Only the main thread can wrap the handlers that are already set, and another one may have attached."""
    if frame.f_code is DeferredHandler.__call__.__code__:
        return True
    handlers = map(_get_handler, _signal.valid_signals())
    return any(getattr(handler, "__code__", None) is frame.f_code for handler in handlers)


def _was_sent_by_thread(error: BaseException) -> bool:
    """`PyThreadState_SetAsyncExc`, which timeout libraries use, raises a bare class where no `raise` stands."""
    last = error.__traceback__
    if last is None or error.args or isinstance(error, MemoryError | StopIteration):
        return False
    while last.tb_next is not None:
        last = last.tb_next
    return last.tb_frame.f_code.co_code[last.tb_lasti] not in _RAISING_OPCODES


def _unwrap(handler: Any) -> Any:
    if isinstance(handler, DeferredHandler):
        return handler.handler
    return handler


def _exchange_handlers(exchange: Callable[[Any], Any]) -> None:
    """Python alone learns of it. A native handler may lie on top of Python's, so the system's action is kept."""
    if threading.get_ident() != threading.main_thread().ident:
        return
    sigaction = ctypes.CDLL(None).sigaction
    for number in _signal.valid_signals():
        handler = _get_handler(number)
        exchanged = exchange(handler)
        if exchanged is not handler:
            action = ctypes.create_string_buffer(_ACTION_BYTES)
            sigaction(number, None, action)
            _set_handler(number, exchanged)
            sigaction(number, action, None)
