"""Follows the job's own exceptions through the recorded calls."""

import traceback
from collections.abc import Iterable

from probe.storage import events
from probe.storage.journal.writer import Journal
from probe.storage.manifest import redact
from probe.worker_hooks.calls import Call, Site
from probe.worker_hooks.capture.communication import describe_error
from probe.worker_hooks.capture.stacks import Stacks
from probe.worker_hooks.capture.step_clock import StepClock


class Exceptions:
    """An exception that leaves a pass is journalled, since the loop may catch it and fall out of step."""

    def __init__(self, journal: Journal, clock: StepClock, stacks: Stacks) -> None:
        self._journal = journal
        self._clock = clock
        self._stacks = stacks
        # The id of the last exception seen, and the innermost call that it came out of.
        self._raised_in: tuple[int, Call] | None = None
        self._journalled_step: int | None = None

    def note(self, error: BaseException, call: Call) -> None:
        """It has come out of this call."""
        if self._raised_in is None or self._raised_in[0] != id(error):
            self._raised_in = (id(error), call)

    def note_failed_pass(self, error: BaseException, call: Call) -> None:
        """It has come out of a model, or of a backward pass. The first in each step is journalled."""
        self.note(error, call)
        if not isinstance(error, Exception) or self._journalled_step == self._clock.step:
            return
        self._journalled_step = self._clock.step
        innermost = self.call_that_raised([error]) or call
        _, source = self._stacks.describe(traceback.walk_tb(error.__traceback__))
        source = source or self._stacks.source(innermost.stack or call.stack)
        self._journal.event(events.Raised(redact(describe_error(error)) or "", describe_site(innermost.site), source))

    def call_that_raised(self, errors: Iterable[BaseException]) -> Call | None:
        """The innermost call that one of these exceptions came out of, if that is known."""
        if self._raised_in is None:
            return None
        error_id, call = self._raised_in
        if any(id(error) == error_id for error in errors):
            return call
        return None


def describe_site(site: Site) -> str:
    if site.module in (None, site.name):
        return site.name
    return f"{site.name} ({site.module})"
