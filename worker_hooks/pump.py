"""The rank's one background thread: flushes the journal, streams it, and seals finished segments as Parquet."""

import threading
from collections.abc import Callable
from typing import NamedTuple, Protocol

import pyarrow as pa

from probe.storage import parts
from probe.storage.decoder import SegmentDecoder
from probe.storage.errors import DamagedFileError
from probe.storage.manifest import RankManifest, State
from probe.storage.schema import Batch

from .recorder import Recorder

INTERVAL_S = 0.25
# A step with more rows than this is committed in parts, so that it never has to be held whole.
MAX_UNCOMMITTED_BYTES = 8 << 20


class Orders(NamedTuple):
    """What the coordinator answers to a batch."""

    has_error: bool = False
    stop_as: State | None = None


class Sink(Protocol):
    """Where committed rows are streamed to."""

    orders: Orders

    def is_ready(self, *, wait: bool) -> bool:
        """False while the last batch is still being taken in. Rows then wait in the journal."""

    def send(self, batch: Batch, manifest: RankManifest | None) -> None: ...


class Pump:
    def __init__(self, recorder: Recorder, sink: Sink | None, check: Callable[[], None]) -> None:
        self._recorder, self._sink, self._check = recorder, sink, check
        self._segment = 0
        self._decoder: SegmentDecoder | None = None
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
            self._sink.send({}, manifest)

    def drain(self, manifest: RankManifest) -> None:
        """After `stop` and the journal's close."""
        self._forward(must_finish=True)
        if self._sink is not None and self._sink.is_ready(wait=True):
            self._sink.send({}, manifest)
            self._sink.is_ready(wait=True)

    def _run(self) -> None:
        recorder = self._recorder
        while not self._stopping.wait(INTERVAL_S):
            try:
                self._check()
                if self._stopping.is_set():
                    return
                if recorder.journal.uncommitted_bytes >= MAX_UNCOMMITTED_BYTES:
                    recorder.clock.settle(is_urgent=False)
                    recorder.journal.flush(may_roll=True)
                recorder.journal.flush()
                self._forward(must_finish=False)
            except Exception as error:
                recorder.fail("stalls and the live stream", error)

    def _forward(self, *, must_finish: bool) -> None:
        journal, sink = self._recorder.journal, self._sink
        while journal.files is not None:
            is_finished = self._segment < journal.segment
            path = journal.files.segment(self._segment)
            if sink is not None:
                if not sink.is_ready(wait=must_finish):
                    return
                self._decoder = self._decoder or SegmentDecoder(path)
                # An empty batch is sent too, for the orders that come back.
                sink.send(self._decoder.read(to_the_end=is_finished) if path.exists() else {}, None)
            if not is_finished:
                return
            try:
                parts.seal(journal.files, self._segment)
            except (OSError, DamagedFileError) as error:
                self._recorder.warn("seal", f"a part of the journal stays as it is, for Parquet failed: {error}")
            self._segment, self._decoder = self._segment + 1, None
            pa.default_memory_pool().release_unused()
