"""Reports each finding once, as it is made: to the log, to the user's `on_finding`, and to the outlets."""

import logging
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING

from probe.analysis.finding import Finding, is_news, take_new
from probe.utils.logs import get_logger
from probe.worker_hooks.capture.communication import describe_error

if TYPE_CHECKING:
    from probe.live.outlets import Outlets
    from probe.live.status import Status

logger = get_logger(__name__)

OnFinding = Callable[[Finding], object]


class Notifier:
    """Takes all current findings again and again, and reports only those that it has not seen."""

    def __init__(self, callback: OnFinding | None, outlets: "Outlets | None" = None) -> None:
        self._callback = callback
        self._outlets = outlets
        self._seen: set[Hashable] = set()

    def notify(self, findings: list[Finding]) -> None:
        """While the job runs."""
        for finding in take_new(findings, self._seen):
            log(finding, finding.headline)
            self._pass_on(finding)

    def update(self, status: "Status") -> None:
        if self._outlets:
            self._outlets.update(status)

    def catch_up(self, findings: list[Finding]) -> None:
        """For the findings that showed only at the end. The verdict follows, so they are not logged."""
        for finding in take_new(findings, self._seen):
            self._pass_on(finding)

    def _pass_on(self, finding: Finding) -> None:
        if self._outlets and is_news(finding):
            self._outlets.tell(finding)
        call_back(self._callback, finding)


def log(finding: Finding, text: str | None = None) -> None:
    """If it is news. A handler finds it as the record's attribute `finding`."""
    if is_news(finding):
        level = logging.ERROR if finding.severity == "error" else logging.WARNING
        logger.log(level, "%s", text or finding, extra={"finding": finding})


def call_back(callback: OnFinding | None, finding: Finding) -> None:
    if callback is None:
        return
    try:
        callback(finding)
    except Exception as error:
        logger.warning("on_finding raised %s. The job goes on", describe_error(error))
