"""Reports each finding once, as it is made: to the log, and to the user's `on_finding`."""

import logging
from collections.abc import Callable, Hashable

from probe.analysis.finding import Finding, is_news, take_new
from probe.utils.logs import get_logger
from probe.worker_hooks.capture.communication import describe_error

logger = get_logger(__name__)


class Notifier:
    """Takes all current findings again and again, and reports only those that it has not seen."""

    def __init__(self, callback: Callable[[Finding], object] | None) -> None:
        self._callback = callback
        self._seen: set[Hashable] = set()

    def notify(self, findings: list[Finding]) -> None:
        """While the job runs."""
        for finding in take_new(findings, self._seen):
            if is_news(finding):
                level = logging.ERROR if finding.severity == "error" else logging.WARNING
                logger.log(level, "%s", finding.headline)
            self._call_back(finding)

    def catch_up(self, findings: list[Finding]) -> None:
        """For the findings that showed only at the end. The verdict follows, so they are not logged."""
        for finding in take_new(findings, self._seen):
            self._call_back(finding)

    def _call_back(self, finding: Finding) -> None:
        if self._callback is None:
            return
        try:
            self._callback(finding)
        except Exception as error:
            logger.warning("on_finding raised %s. The job goes on", describe_error(error))
