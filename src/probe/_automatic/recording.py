"""The recording of a process that `PROBE_OUTPUT` has turned on. It is `attach`, with no block around the training."""

import atexit
import contextlib
import os
import threading
from collections.abc import Callable

from probe import _attach
from probe._automatic import scopes
from probe.live import attached_rank
from probe.storage import layout
from probe.worker_hooks import framework, session
from probe.worker_hooks.config import has_option

_DEFAULTS = {"level": "auto"}


class Recording:
    """`on_end` is called when a later training in this process could be recorded too."""

    def __init__(self, output: str, config: str | None, trainer: str, on_end: Callable[[], None]) -> None:
        self.thread = threading.get_ident()
        self._on_end = on_end
        self._stack = contextlib.ExitStack()
        self._session: session.Session | None = None
        self._idle_descriptor: int | None = None
        if session.current is not None:  # `attach` or `launch` is at work
            return
        options = {name: value for name, value in _DEFAULTS.items() if not has_option(config, name)}
        settings = _attach.checked(output, None, options | {"config": config})
        name = "mindspore" if framework.in_use() == "mindspore" else trainer
        self._stack.enter_context(_attach.recording(*settings, name, give_way=lambda: self.end(None)))
        self._session = session.current
        atexit.register(self._at_exit)
        os.register_at_fork(after_in_child=self._forget)

    def end(self, error: BaseException | None) -> None:
        """Raises SystemExit if the job must stop."""
        if scopes.current is not self:
            return
        scopes.current = None
        atexit.unregister(self._at_exit)
        self.set_busy()
        try:
            self._stack.__exit__(type(error) if error else None, error, error.__traceback__ if error else None)
        finally:
            if self._idle_descriptor is not None:
                os.close(self._idle_descriptor)
                self._idle_descriptor = None
            self._on_end()

    def set_busy(self) -> None:
        if self._idle_descriptor is not None:
            with contextlib.suppress(OSError):
                os.ftruncate(self._idle_descriptor, 0)

    def set_idle(self, error: BaseException | None) -> None:
        """Ray ends an actor without a word, so its ending is written down beforehand, after each call."""
        if self._session is None:
            return
        with contextlib.suppress(Exception):
            ending = self._session.ending_after(error)
            if files := self._session.files:
                if self._idle_descriptor is None:
                    path = files.log(layout.IDLE)
                    path.parent.mkdir(parents=True, exist_ok=True)
                    self._idle_descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
                os.pwrite(self._idle_descriptor, ending.model_dump_json().encode(), 0)

    def _at_exit(self) -> None:
        try:
            self.end(_attach.error_that_ended_script())
        except SystemExit as stop:
            # An exit handler can't set the exit code.
            atexit._run_exitfuncs()
            attached_rank.exit_now(stop)

    def _forget(self) -> None:
        """In a forked child. If the parent has only built the optimizer, the child may be the one that trains."""
        if scopes.current is not self:
            return
        scopes.current = None
        self._idle_descriptor = None
        atexit.unregister(self._at_exit)
        if self._session is not None and self._session.files is None:
            self._on_end()
