"""Shows how far long work has come: as a bar on a terminal, and elsewhere as a line now and then, both on stderr."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator, Sequence

from probe.storage.reader.stored_run import StoredRank

# Work that is over sooner shows nothing.
AFTER_S = 1.0
LINE_EVERY_S = 10.0


@contextlib.contextmanager
def progress(what: str, total: float) -> Iterator[Callable[[float], None]]:
    """Yields a function that takes how much more is done."""
    done, bar, is_terminal = 0.0, None, sys.stderr is not None and sys.stderr.isatty()
    due_s = time.monotonic() + (AFTER_S if is_terminal else LINE_EVERY_S)

    def advance(amount: float) -> None:
        nonlocal done, due_s, bar
        done += amount
        if time.monotonic() < due_s:
            return
        if not is_terminal:
            print(f"probe: {what}: {min(1, done / (total or 1)):.0%}", file=sys.stderr, flush=True)
            due_s = time.monotonic() + LINE_EVERY_S
            return
        if bar is None:
            from rich.console import Console
            from rich.progress import Progress

            bar = stack.enter_context(Progress(console=Console(stderr=True), transient=True))
            bar.add_task(what, total=total)
        bar.update(bar.task_ids[0], completed=done)

    with contextlib.ExitStack() as stack:
        yield advance


@contextlib.contextmanager
def reading(what: str, ranks: Sequence[StoredRank]) -> Iterator[None]:
    """For one pass over these ranks."""
    with progress(what, sum(rank.manifest.num_segments or rank.segments.count() for rank in ranks)) as advance:
        for rank in ranks:
            rank.segments.on_progress = lambda: advance(1)
        try:
            yield
        finally:
            for rank in ranks:
                rank.segments.on_progress = None
