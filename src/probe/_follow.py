"""`probe check --follow`: judges a running job again and again."""

import contextlib
import sys
import time
from collections.abc import Hashable

from probe import _run
from probe.analysis.diagnosis import collect_garbage_rarely
from probe.analysis.finding import identity, is_news
from probe.report import text
from probe.utils.errors import ProbeError

# Each look reads the whole run, so a pause lasts at least this long, and several times as long as the look did.
MIN_PAUSE_S, PAUSE_FACTOR = 1.0, 3
# How long a job gets to write its first files.
START_S = 60.0


def followed(path: str, attempt: int | None) -> _run.Run:
    """Findings go to stderr as they are made. Returns when the job has ended, or at Ctrl-C."""
    collect_garbage_rarely()
    run, told = _first_look(path, attempt), set[Hashable]()
    judged = run
    with contextlib.suppress(KeyboardInterrupt):
        while _is_running(run):
            started_s = time.monotonic()
            for finding in run.findings:
                if is_news(finding) and identity(finding) not in told:
                    told.add(identity(finding))
                    _say(str(finding))
            judged = run
            time.sleep(max(MIN_PAUSE_S, PAUSE_FACTOR * (time.monotonic() - started_s)))
            run = _run.open(path, attempt=attempt)
        return run
    return judged


def _first_look(path: str, attempt: int | None) -> _run.Run:
    _say("following the job. Ctrl-C gives the verdict so far")
    deadline_s = time.monotonic() + START_S
    while time.monotonic() < deadline_s:
        with contextlib.suppress(ProbeError):
            if (run := _run.open(path, attempt=attempt))._stored.ranks:
                return run
        time.sleep(MIN_PAUSE_S)
    return _run.open(path, attempt=attempt)


def _is_running(run: _run.Run) -> bool:
    return any(rank.manifest.ending.state == "running" for rank in run._stored.ranks)


def _say(message: str) -> None:
    print(f"probe: {text.printable(message)}", file=sys.stderr, flush=True)
