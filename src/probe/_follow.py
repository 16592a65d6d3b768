"""`probe check --follow`: judges a running job again and again."""

import logging
import time
from collections.abc import Hashable
from typing import Any

from probe import _run
from probe.analysis.diagnosis import collect_garbage_rarely
from probe.analysis.finding import Finding, is_news, take_new
from probe.utils.errors import OptionError, ProbeError
from probe.utils.logs import get_logger

logger = get_logger(__name__)

# Each check reads the whole run, so a pause lasts at least this long, and several times as long as the check did.
MIN_PAUSE_S = 1.0
PAUSE_FACTOR = 3
# How long a job gets to write its first files.
START_TIMEOUT_S = 60.0


def follow(path: str, **options: Any) -> _run.Run:
    """Log the findings as they are made. Returns when the job has ended, or at Ctrl-C with the last run judged.

    `options` are those of `probe.open`.
    """
    collect_garbage_rarely()
    logger.info("following the job. Ctrl-C gives the verdict so far")
    run = _open_once_started(path, **options)
    last_judged = run
    seen: set[Hashable] = set()
    try:
        while _is_running(run):
            started_s = time.monotonic()
            _log_new(run.findings, seen)
            last_judged = run
            time.sleep(max(MIN_PAUSE_S, PAUSE_FACTOR * (time.monotonic() - started_s)))
            run = _run.open(path, **options)
    except KeyboardInterrupt:
        return last_judged
    return run


def _open_once_started(path: str, **options: Any) -> _run.Run:
    deadline_s = time.monotonic() + START_TIMEOUT_S
    while time.monotonic() < deadline_s:
        try:
            run = _run.open(path, **options)
            if run._stored.ranks:
                return run
        except OptionError:
            raise  # no wait mends the path itself
        except ProbeError:
            pass
        time.sleep(MIN_PAUSE_S)
    return _run.open(path, **options)


def _is_running(run: _run.Run) -> bool:
    return any(rank.manifest.ending.state == "running" and not rank.is_manifest_damaged for rank in run._stored.ranks)


def _log_new(findings: list[Finding], seen: set[Hashable]) -> None:
    for finding in take_new(findings, seen):
        if is_news(finding):
            level = logging.ERROR if finding.severity == "error" else logging.WARNING
            logger.log(level, "%s", finding)
