"""The rank's background thread: flushes the journal, streams it, and compacts finished segments to Parquet."""

import contextlib
import functools
import threading
from collections import deque
from collections.abc import Callable
from typing import NamedTuple, Protocol

import pyarrow as pa

from probe.storage.journal import writer
from probe.storage.journal.decoder import SegmentDecoder
from probe.storage.journal.writer import Journal
from probe.storage.layout import RankFiles
from probe.storage.manifest import RankManifest, State
from probe.storage.parquet import compactor
from probe.storage.parquet.retention import Retention
from probe.storage.parquet.thinning import MAX_SHARE_OF_JOURNAL, Thinning
from probe.storage.schema import Batch
from probe.utils.errors import DamagedFileError
from probe.worker_hooks.capture.step_clock import StepClock
from probe.worker_hooks.config import Capture
from probe.worker_hooks.diagnostics import Diagnostics

INTERVAL_S = 0.25
# A step with more rows than this is committed in parts, so that it never has to be held whole.
MAX_UNCOMMITTED_BYTES = 8 << 20
# Past this, rows are thinned out whether or not the watcher has seen them.
MAX_SEGMENTS_HELD = 64


class CoordinatorReply(NamedTuple):
    """What the coordinator answers to a batch."""

    has_error: bool = False
    stop_as: State | None = None
    # The steps that findings name, of all those before `judged_step`. That is None without a coordinator.
    steps_of_findings: tuple[int, ...] = ()
    judged_step: int | None = None


class Sink(Protocol):
    """Where committed rows are streamed to."""

    reply: CoordinatorReply

    def is_ready(self, *, wait: bool) -> bool:
        """False while the last batch is still being taken in. Rows then wait in the journal."""

    def send(self, batch: Batch, manifest: RankManifest | None) -> None:
        """Hand over rows, or the rank's manifest, without waiting for the reply."""


class _FinishedSegment(NamedTuple):
    number: int
    # None if all of its rows are kept.
    last_step: int | None


class Flusher:
    """A few times a second, it calls `check`, flushes the journal, and passes on what that has written."""

    def __init__(
        self,
        journal: Journal,
        clock: StepClock,
        diagnostics: Diagnostics,
        capture: Capture,
        sink: Sink | None,
        check: Callable[[], None],
        orders: Callable[[], CoordinatorReply],
    ) -> None:
        self._journal = journal
        self._clock = clock
        self._diagnostics = diagnostics
        self._sink = sink
        self._check = check
        self._orders = orders
        self._retention: Retention | None = None
        self._max_segments = compactor.MAX_SEGMENTS_PER_PART
        if capture.keep_steps:
            self._retention = Retention(capture.keep_steps, capture.first_step)
        elif capture.max_disk_mb:
            max_bytes = capture.max_disk_mb * 1e6
            self._retention = Thinning(max_bytes, capture.first_step)
            self._max_segments = max(1, int(MAX_SHARE_OF_JOURNAL * max_bytes / writer.SEGMENT_BYTES))
        # The segment that is being streamed.
        self._segment = 0
        self._decoder = SegmentDecoder(derives_series=False)
        self._compactor: compactor.Compactor | None = None
        # They wait here until it is known which of their rows are kept.
        self._finished: deque[_FinishedSegment] = deque()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="probe-flusher", daemon=True)

    @property
    def reply(self) -> CoordinatorReply:
        """The coordinator's latest, or without one the watcher's."""
        if self._sink is None:
            return self._orders()
        return self._sink.reply

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Any thread may call this, the flusher's own included."""
        self._stopping.set()
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join()

    def send_manifest(self, manifest: RankManifest) -> None:
        """Tell the coordinator of this rank."""
        if self._sink is not None:
            self._sink.send({}, manifest.model_copy())

    def drain(self, files: RankFiles, manifest: RankManifest) -> None:
        """Pass on all that is left. Call it after `stop` and the journal's close."""
        self._stream(files, must_finish=True)
        self._compact(files, must_finish=True)
        if self._sink is not None and self._sink.is_ready(wait=True):
            self._sink.send({}, manifest)
            self._sink.is_ready(wait=True)

    def _run(self) -> None:
        while not self._stopping.wait(INTERVAL_S):
            try:
                self._check()
                if not self._stopping.is_set():
                    self._flush()
            except Exception as error:
                self._diagnostics.fail("stalls and the live stream", error)

    def _flush(self) -> None:
        journal = self._journal
        if journal.uncommitted_bytes >= MAX_UNCOMMITTED_BYTES:
            self._clock.commit_now(is_urgent=False)
            journal.flush(may_roll=True)
        journal.flush()
        if not journal.is_provisional and journal.files is not None:
            self._stream(journal.files, must_finish=False)
            self._compact(journal.files, must_finish=False)

    def _stream(self, files: RankFiles, *, must_finish: bool) -> None:
        sink = self._sink
        while sink is None or sink.is_ready(wait=must_finish):
            is_finished = self._segment < self._journal.segment
            if sink is not None:
                batch: Batch = {}
                with contextlib.suppress(FileNotFoundError), files.segment(self._segment).open("rb") as file:
                    batch = self._decoder.read(file, to_the_end=is_finished)
                sink.send(batch, None)  # even an empty one, for the reply that comes back
            if not is_finished:
                return
            self._finish_segment(files)

    def _finish_segment(self, files: RankFiles) -> None:
        last_step = None
        if self._retention and self._retention.drops_rows:
            last_step = 0
            with contextlib.suppress(OSError, DamagedFileError):  # compaction will meet it again, and say so
                last_step = self._retention.look_at(compactor.decode(files, self._segment))
        self._finished.append(_FinishedSegment(self._segment, last_step))
        self._segment += 1
        self._decoder = SegmentDecoder(derives_series=False)

    def _compact(self, files: RankFiles, *, must_finish: bool) -> None:
        retention = self._retention
        reply = self.reply
        judged_step = self._clock.step
        if must_finish:
            judged_step -= 1  # closing has begun one more
        is_watcher_behind = self._sink is None and len(self._finished) > MAX_SEGMENTS_HELD
        if reply.judged_step is not None and not is_watcher_behind:
            judged_step = min(judged_step, reply.judged_step)

        self._compactor = self._compactor or compactor.Compactor(files, max_segments=self._max_segments)
        if retention:
            retention.keep_around(reply.steps_of_findings)
        try:
            while self._finished:
                number, last_step = self._finished[0]
                if retention is None or last_step is None:
                    self._finished.popleft()
                    self._compactor.add(number)
                elif must_finish or retention.is_decided(last_step, judged_step):
                    self._finished.popleft()
                    self._compactor.add(number, functools.partial(retention.select, judged_step=judged_step))
                else:
                    break
                if retention:
                    retention.note_stored(self._compactor.num_bytes)
                pa.default_memory_pool().release_unused()
            if must_finish:
                self._compactor.finish()
        except (OSError, DamagedFileError) as error:
            # Nothing is lost by this, so the run is told nothing.
            self._diagnostics.tell("compaction", f"a part of the journal stays as it is, for Parquet failed: {error}")
