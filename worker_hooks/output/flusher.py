"""The rank's background thread: flushes the journal, streams it, and seals finished segments as Parquet."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable
from typing import NamedTuple, Protocol

import pyarrow as pa

from probe.storage.journal.decoder import SegmentDecoder
from probe.storage.layout import RankFiles
from probe.storage.manifest import RankManifest, State
from probe.storage.parquet import compactor
from probe.storage.parquet.retention import Retention
from probe.storage.schema import Batch
from probe.utils.errors import DamagedFileError
from probe.worker_hooks.recorder import Recorder

INTERVAL_S = 0.25
# A step with more rows than this is committed in parts, so that it never has to be held whole.
MAX_UNCOMMITTED_BYTES = 8 << 20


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

    def send(self, batch: Batch, manifest: RankManifest | None) -> None: ...


class Flusher:
    def __init__(self, recorder: Recorder, sink: Sink | None, check: Callable[[], None]) -> None:
        self._recorder, self._sink, self._check = recorder, sink, check
        capture = recorder.capture
        self._retention = Retention(capture.keep_steps, capture.first_step) if capture.keep_steps else None
        self._segment = 0
        self._decoder = SegmentDecoder(derives_series=False)
        self._sealer: compactor.Compactor | None = None
        # Finished segments with their last steps, until it is known which of their rows are kept.
        self._unsealed: deque[tuple[int, int]] = deque()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="probe-pump", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        if self._thread.is_alive() and self._thread is not threading.current_thread():
            self._thread.join()

    def introduce(self, manifest: RankManifest) -> None:
        if self._sink is not None:
            self._sink.send({}, manifest.model_copy())

    def drain(self, files: RankFiles, manifest: RankManifest) -> None:
        """After `stop` and the journal's close."""
        self._stream(files, must_finish=True)
        self._seal(files, must_finish=True)
        if self._sink is not None and self._sink.is_ready(wait=True):
            self._sink.send({}, manifest)
            self._sink.is_ready(wait=True)

    def _run(self) -> None:
        recorder, journal = self._recorder, self._recorder.journal
        while not self._stopping.wait(INTERVAL_S):
            try:
                self._check()
                if self._stopping.is_set():
                    return
                if journal.uncommitted_bytes >= MAX_UNCOMMITTED_BYTES:
                    recorder.clock.settle(is_urgent=False)
                    journal.flush(may_roll=True)
                journal.flush()
                if journal.files is not None:
                    self._stream(journal.files, must_finish=False)
                    self._seal(journal.files, must_finish=False)
            except Exception as error:
                recorder.fail("stalls and the live stream", error)

    def _stream(self, files: RankFiles, *, must_finish: bool) -> None:
        sink = self._sink
        while sink is None or sink.is_ready(wait=must_finish):
            is_finished = self._segment < self._recorder.journal.segment
            if sink is not None:
                batch: Batch = {}
                with contextlib.suppress(FileNotFoundError), files.segment(self._segment).open("rb") as file:
                    batch = self._decoder.read(file, to_the_end=is_finished)
                sink.send(batch, None)  # even an empty one, for the orders that come back
            if not is_finished:
                return
            last_step = 0
            with contextlib.suppress(OSError, DamagedFileError):  # sealing will meet it again, and say so
                last_step = self._retention.look_at(compactor.decode(files, self._segment)) if self._retention else 0
            self._unsealed.append((self._segment, last_step))
            self._segment, self._decoder = self._segment + 1, SegmentDecoder(derives_series=False)

    def _seal(self, files: RankFiles, *, must_finish: bool) -> None:
        retention, reply = self._retention, self._sink.reply if self._sink else CoordinatorReply()
        own_step = self._recorder.clock.step - must_finish  # closing has begun one more
        judged_step = own_step if reply.judged_step is None else min(own_step, reply.judged_step)
        self._sealer = self._sealer or compactor.Compactor(files)
        if retention:
            retention.keep_around(reply.steps_of_findings)
        try:
            while self._unsealed and (
                must_finish or not retention or retention.is_decided(self._unsealed[0][1], judged_step)
            ):
                segment = self._unsealed.popleft()[0]
                self._sealer.add(segment, lambda batch: retention.select(batch, judged_step) if retention else batch)
                pa.default_memory_pool().release_unused()
            if must_finish:
                self._sealer.finish()
        except (OSError, DamagedFileError) as error:
            # Nothing is lost by this, so the run is told nothing.
            self._recorder.tell("seal", f"a part of the journal stays as it is, for Parquet failed: {error}")
