"""Shows how far long work has come: as a bar on a terminal, and elsewhere as a log line now and then."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from probe.storage.reader.stored_run import StoredRank
from probe.utils.logs import get_logger

if TYPE_CHECKING:
    from rich.progress import Progress

logger = get_logger(__name__)

# Work that is over sooner shows nothing.
BAR_AFTER_S = 1.0
LINE_EVERY_S = 10.0


class _Bar:
    """On stderr. While it shows, Rich puts other lines above it."""

    def __init__(self, what: str, total: float) -> None:
        self._what = what
        self._total = total
        self._due_s = time.monotonic() + BAR_AFTER_S
        self._progress: Progress | None = None
        self._done = 0.0

    def advance(self, amount: float) -> None:
        self._done += amount
        if time.monotonic() < self._due_s:
            return
        if self._progress is None:
            from rich.console import Console
            from rich.progress import Progress

            self._progress = Progress(console=Console(stderr=True), transient=True)
            self._progress.start()
            self._progress.add_task(self._what, total=self._total)
        self._progress.update(self._progress.task_ids[0], completed=self._done)

    def close(self) -> None:
        if self._progress is not None:
            self._progress.stop()


class _LogLines:
    def __init__(self, what: str, total: float) -> None:
        self._what = what
        self._total = total or 1
        self._due_s = time.monotonic() + LINE_EVERY_S
        self._done = 0.0

    def advance(self, amount: float) -> None:
        self._done += amount
        if time.monotonic() >= self._due_s:
            logger.info(f"{self._what}: {min(1, self._done / self._total):.0%}")
            self._due_s = time.monotonic() + LINE_EVERY_S


@contextlib.contextmanager
def progress(what: str, total: float) -> Iterator[Callable[[float], None]]:
    """Yields a function that takes how much more is done."""
    if sys.stderr is not None and sys.stderr.isatty():
        with contextlib.closing(_Bar(what, total)) as bar:
            yield bar.advance
    else:
        yield _LogLines(what, total).advance


@contextlib.contextmanager
def reading(what: str, ranks: Sequence[StoredRank]) -> Iterator[None]:
    """Shows the progress of one pass over these ranks' segments."""
    num_segments = sum(rank.manifest.num_segments or rank.segments.count() for rank in ranks)
    with progress(what, num_segments) as advance:
        for rank in ranks:
            rank.segments.on_progress = lambda: advance(1)
        try:
            yield
        finally:
            for rank in ranks:
                rank.segments.on_progress = None
