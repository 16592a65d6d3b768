"""Learns which line of the loss code makes which autograd node, by tracing Python in a few steps.

A dispatch mode could tell as well, but torch computes some results otherwise under one. A trace function changes none.
"""

import bisect
import functools
import sys
import threading
from types import FrameType
from typing import Any, NamedTuple

from probe.worker_hooks.capture import stacks
from probe.worker_hooks.torch import compat

MAX_TRACES = 64
MAX_EVENTS = 20_000


class Position(NamedTuple):
    """A line of the user's code."""

    source: str | None = None
    function: str | None = None

    @classmethod
    def of(cls, frame: FrameType) -> "Position":
        return cls(f"{frame.f_code.co_filename}:{frame.f_lineno}", frame.f_code.co_name)


class LineTracer:
    """It traces from the end of a forward pass to the next pass. It never takes the place of a debugger's function."""

    def __init__(self, known_stacks: stacks.Stacks) -> None:
        self.is_wanted = True
        self._is_users = functools.cache(known_stacks.is_users)
        self._num_traces = 0
        self._num_events = 0
        self._thread: int | None = None
        # In order: the number of the next node, and the line that began to run then.
        self._first_nodes: list[int] = []
        self._positions: list[Position] = []
        # A bound method is a new object each time.
        self._trace = self._on_event

    def start(self) -> None:
        if not self.is_wanted or self._num_traces >= MAX_TRACES or self._thread is not None or sys.gettrace():
            return
        self._num_traces += 1
        self._num_events = 0
        self._thread = threading.get_ident()
        for outer in stacks.walk(sys._getframe(1)):
            if self._is_users(outer.f_code.co_filename):
                outer.f_trace = self._trace
        self._note(sys._getframe(1))
        sys.settrace(self._trace)

    def stop(self) -> None:
        if self._thread != threading.get_ident():
            return
        self._thread = None
        if sys.gettrace() is self._trace:
            sys.settrace(None)
        for frame in stacks.walk(sys._getframe(1)):
            if frame.f_trace is self._trace:
                frame.f_trace = None
        self._note(None)

    def take(self, nodes: list[int]) -> list[Position] | None:
        """The lines that made the nodes of these numbers. None if nothing was traced since the last time."""
        if not self._first_nodes:
            return None
        indices = [bisect.bisect_right(self._first_nodes, node) - 1 for node in nodes]
        positions = [self._positions[index] if index >= 0 else Position() for index in indices]
        self._first_nodes = []
        self._positions = []
        return positions

    @compat.never_compiled
    def _on_event(self, frame: FrameType, event: str, _: Any) -> Any:
        if self._thread != threading.get_ident():
            return None
        self._num_events += 1
        if self._num_events > MAX_EVENTS:
            self.stop()
            return None
        if not self._is_users(frame.f_code.co_filename):
            return None
        if event == "line":
            self._note(frame)
        elif event == "return":
            self._note(frame.f_back)
        return self._trace

    def _note(self, frame: FrameType | None) -> None:
        """Nodes come from the innermost line of the user's at or above this frame, until the next call."""
        while frame is not None and not self._is_users(frame.f_code.co_filename):
            frame = frame.f_back
        node = compat.sequence_number()
        if self._first_nodes and self._first_nodes[-1] == node:
            del self._first_nodes[-1], self._positions[-1]
        self._first_nodes.append(node)
        self._positions.append(Position() if frame is None else Position.of(frame))
