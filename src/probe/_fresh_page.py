"""`probe report --follow`: writes a running job's page again and again."""

import time
from pathlib import Path

from probe import _pages
from probe.analysis.finding import Finding, by_severity, is_news
from probe.checks import restarts
from probe.report.page import pages
from probe.storage.reader.stored_run import StoredRun
from probe.utils.errors import ProbeError
from probe.utils.logs import get_logger

logger = get_logger(__name__)

MIN_PAUSE_S = 10.0
# Drawing reads the whole run, so the pause after it is this many times as long. A longer job then costs no more a day.
PAUSE_FACTOR = 9
# A page that is overdue by this long has lost its writer.
MAX_DELAY_S = 600.0


class FreshPage:
    """A new finding is written at once, with the charts as they were last drawn."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._attempt: int | None = None
        self._restarts: list[Finding] = []
        self._headlines: list[str] = []
        self._drawn = pages.Drawn({})
        self._drawn_s = 0.0
        self._pause_s = 0.0
        # By the monotonic clock.
        self._due_s = 0.0
        self._target: Path | str | None = None
        self._has_failed = False

    def update(self, run: StoredRun, findings: list[Finding]) -> None:
        """Call it after each look at the run."""
        if run.attempt != self._attempt:
            self._begin_attempt(run)
        headlines = [finding.headline for finding in findings if is_news(finding)]
        # Records that seem to be missing may only be late.
        findings = by_severity([own for own in findings if own.kind != "missing_records"] + self._restarts)
        if headlines != self._headlines:
            self._headlines = headlines
            self._write(run, findings)
        if time.monotonic() >= self._due_s:
            started_s = time.monotonic()
            self._drawn_s = time.time()
            self._drawn = pages.draw(run, findings)
            self._pause_s = max(MIN_PAUSE_S, PAUSE_FACTOR * (time.monotonic() - started_s))
            self._write(run, findings)
            self._due_s = time.monotonic() + self._pause_s

    def _begin_attempt(self, run: StoredRun) -> None:
        self._attempt = run.attempt
        self._restarts = restarts.findings(run, resumes=True)
        self._drawn = pages.Drawn({}, notes=("The charts are being drawn.",))
        self._drawn_s = self._due_s = 0.0

    def _write(self, run: StoredRun, findings: list[Finding]) -> None:
        now_s = time.time()
        refresh = pages.Refresh(now_s, self._drawn_s, expires_s=now_s + 2 * self._pause_s + MAX_DELAY_S)
        try:
            target = _pages.write(
                lambda: pages.of_drawn(run, findings, self._drawn, refresh), self._path, run, "report"
            )
        except ProbeError as error:
            if self._target is None:
                raise
            if not self._has_failed:  # a store may be down for a while
                logger.warning("%s It will be tried again", error)
            self._has_failed = True
            return
        self._has_failed = False
        if target != self._target:
            logger.info("the page is %s. It reloads itself", target)
        self._target = target
