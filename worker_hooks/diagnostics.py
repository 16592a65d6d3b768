"""Tells the user what could not be recorded."""

import traceback

from probe.storage import events
from probe.storage.journal.writer import Journal
from probe.storage.manifest import redact
from probe.utils import formatting
from probe.utils.logs import get_logger
from probe.worker_hooks.coverage import Coverage, Signals
from probe.worker_hooks.signal_handlers import is_interruption

logger = get_logger(__name__)

MAX_TOPICS = 50
MAX_TRACEBACK_CHARS = 4000


class Diagnostics:
    """Each topic is told once."""

    def __init__(self, journal: Journal, coverage: Coverage) -> None:
        self._journal = journal
        self._coverage = coverage
        self.num_failures = 0
        self._topics: set[str] = set()

    def tell(self, topic: str, message: str) -> bool:
        """Log the message, if its topic is new. Returns whether it was."""
        if topic in self._topics or len(self._topics) >= MAX_TOPICS:
            return False
        self._topics.add(topic)
        logger.warning(message)
        return True

    def warn(self, topic: str, message: str) -> None:
        """Say, in the log and in the run, that something is not being recorded."""
        if self.tell(topic, message):
            self._journal.event(events.NotRecorded(topic, redact(message) or ""))

    def fail(self, what: str, error: Exception, lost: Signals = (), *, lost_collectives: bool = False) -> None:
        """A hook failed. The training must go on, so a warning is all that comes of it.

        `lost` are the signals that this step now has only in part. `lost_collectives` means that calls are missing.
        An exception of the job's own, such as a signal handler's, is raised again.
        """
        if lost:
            self._coverage.miss(lost)
        if is_interruption(error):
            raise error
        self.num_failures += 1
        if what in self._topics:
            return
        reason = formatting.error_summary(error)
        message = f"records of {what} are missing, because probe failed to take them ({reason})"
        if self.tell(what, message):
            trace = "".join(traceback.format_exception(error))[-MAX_TRACEBACK_CHARS:]
            self._journal.event(events.NotRecorded(what, redact(message) or "", redact(trace), lost_collectives))
