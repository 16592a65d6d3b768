"""Keeps the operators' dispatch mode on the stack only while it is needed, and harms nothing."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from probe.worker_hooks.patches import Patches
from probe.worker_hooks.recorder import Recorder
from probe.worker_hooks.torch import compat


class ModeSwitch:
    """The stack of modes belongs to a thread, so the mode is only ever on that of the thread that has attached.

    With `is_always_needed` the mode has other work than recording, and stays on in steps that are not recorded.
    """

    def __init__(self, recorder: Recorder, mode: Any, *, is_always_needed: bool) -> None:
        self._recorder = recorder
        self._mode = mode
        self._is_always_needed = is_always_needed
        self._is_on_stack = False
        self._num_suspensions = 0

    def install(self, patches: Patches) -> None:
        self._recorder.clock.on_step_begin(self._refresh)
        # A step may begin inside a backward pass, whose changes to the stack don't last.
        self._recorder.on_pass_end(self._refresh)
        for owner, name in compat.PROFILER_SWITCHES:
            patches.replace(owner, name, self._then_refresh(getattr(owner, name)))
        patches.on_undo(self._turn_off)
        self._refresh()

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """No operator is recorded in this block."""
        self._num_suspensions += 1
        try:
            self._refresh()
            yield
        finally:
            self._num_suspensions -= 1
            self._refresh()

    def _then_refresh(self, original: Callable[[], None]) -> Callable[[], None]:
        @functools.wraps(original)
        def switch_profiler() -> None:
            original()
            self._refresh()

        return switch_profiler

    @compat.never_compiled
    def _refresh(self) -> None:
        recorder = self._recorder
        policy = recorder.policy
        is_needed = self._is_always_needed or (policy.level == "op" and (policy.is_active or policy.is_paused))
        if not recorder.threads.is_attached:
            if is_needed and recorder.threads.is_stepping:
                self._miss("threads", "on other threads than the one that has attached")
            return
        is_wanted = is_needed and policy.is_on and not self._num_suspensions
        if is_wanted and compat.is_profiling() and not self._is_always_needed:
            # It would count each operator twice, and time our work as the operator's.
            self._miss("profiler", "while torch's profiler runs")
            is_wanted = False
        was_on_stack = self._is_on_stack
        if not compat.is_in_backward():
            self._set(is_wanted)
        comes_late = not was_on_stack and recorder.clock.has_work
        if is_needed and (comes_late or not self._is_on_stack):
            recorder.coverage.miss(("operators",))

    def _miss(self, topic: str, when: str) -> None:
        self._recorder.coverage.miss(("operators",))
        self._recorder.diagnostics.warn(f"operators: {topic}", f"operators are not recorded {when}")

    def _set(self, is_wanted: bool) -> None:
        if is_wanted and not self._is_on_stack:
            compat.push_mode_at_bottom(self._mode)
            self._is_on_stack = True
        elif self._is_on_stack and not is_wanted:
            self._is_on_stack = not compat.remove_mode(self._mode)

    def _turn_off(self) -> None:
        self._num_suspensions += 1
        compat.remove_mode(self._mode)
        self._is_on_stack = False
