"""Tells the user of each finding once, as it is made."""

from collections.abc import Callable, Hashable

from probe.analysis.finding import Finding, identity, is_news
from probe.utils.formatting import printable
from probe.utils.logs import get_logger
from probe.worker_hooks.capture.communication import describe_error

logger = get_logger(__name__)


class Notifier:
    def __init__(self, callback: Callable[[Finding], object] | None) -> None:
        self._callback = callback
        self._told: set[Hashable] = set()

    def announce(self, findings: list[Finding], show: Callable[[str], None]) -> None:
        for finding in self._new(findings):
            if is_news(finding):
                show(finding.message.partition("\n")[0])
            self._call_back(finding)

    def catch_up(self, findings: list[Finding]) -> None:
        """The findings that showed only at the end. The verdict follows, so they are not printed."""
        for finding in self._new(findings):
            self._call_back(finding)

    def _new(self, findings: list[Finding]) -> list[Finding]:
        keyed = {identity(each): each for each in findings}
        new = [finding for key, finding in keyed.items() if key not in self._told]
        self._told.update(keyed)
        return new

    def _call_back(self, finding: Finding) -> None:
        try:
            if self._callback is not None:
                self._callback(finding)
        except Exception as error:
            logger.warning(printable(f"on_finding raised {describe_error(error)}. The job goes on"))
