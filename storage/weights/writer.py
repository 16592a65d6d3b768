"""Appends to a process's weight log, and tells trainers that their versions are wanted."""

import contextlib
import threading
import time
import uuid
from collections import deque

from probe.storage import manifest
from probe.storage.remote.stores import Folder, Store
from probe.storage.weights import entries
from probe.storage.weights.entries import Demand, Entry
from probe.utils.errors import DamagedFileError

# An object store gets a whole chunk at each write.
CHUNK_BYTES = 1 << 18
# While the store is down. Past this the log ends, since later entries would lack their layout.
MAX_WAITING_BYTES = 64 << 20
REMOTE_PAUSE_S = 1.0
ANNOUNCE_EVERY_S = 60.0
# A process that has announced itself counts for this long.
DEMAND_LASTS_S = 6 * 3600.0
# How often a rank looks for an announcement at most, and all ranks together.
POLL_FOLDER_S = 1.0
POLL_REMOTE_S = 10.0
POLLS_PER_S = 50
# Before these first updates a trainer looks every time, since the first syncs may come quickly.
NUM_EAGER_POLLS = 16
CLOSE_TIMEOUT_S = 10.0


class WeightLog:
    """It writes to a folder at once, and to a remote store on a thread of its own. A failed write is tried again."""

    def __init__(self, store: Store) -> None:
        self.world_size = 1
        self._store = store
        self._name = uuid.uuid4().hex
        self._lines: deque[bytes] = deque()
        self._num_waiting_bytes = 0
        self._has_ended = False
        self._chunk = b""
        self._number = 0
        self._has_run = False
        self._demands_ns: dict[Demand, int] = {}
        self._to_announce: set[Demand] = set()
        self._must_poll = False
        self._num_polls = 0
        # By the monotonic clock.
        self._announced_at_s: dict[Demand, float] = {}
        self._polled_at_s = 0.0
        self._lock = threading.Lock()
        self._wake = threading.Event()
        self._thread: threading.Thread | None = None

    def add(self, entry: Entry) -> None:
        """Raises OSError once, if the store has been down for too long."""
        if self._has_ended:
            return
        line = entry.model_dump_json().encode() + b"\n"
        self._lines.append(line)
        self._num_waiting_bytes += len(line)
        self._send()
        if self._num_waiting_bytes > MAX_WAITING_BYTES:
            self._has_ended = True
            raise OSError(f"{self._store} can't be written")

    def announce(self, demand: Demand) -> None:
        """This process computes with weights that some other one may be training."""
        if time.monotonic() - self._announced_at_s.get(demand, -ANNOUNCE_EVERY_S) >= ANNOUNCE_EVERY_S:
            self._announced_at_s[demand] = time.monotonic()
            self._to_announce.add(demand)
            self._send()

    def demand(self) -> Demand | None:
        """The most that a process has announced lately. A remote store's answer counts from the next call."""
        self._num_polls += 1
        pause_s = max(
            POLL_FOLDER_S if isinstance(self._store, Folder) else POLL_REMOTE_S, self.world_size / POLLS_PER_S
        )
        if self._num_polls <= NUM_EAGER_POLLS or time.monotonic() - self._polled_at_s >= pause_s:
            self._polled_at_s = time.monotonic()
            self._must_poll = True
            self._send()
        for demand in reversed(entries.DEMANDS):
            if time.time_ns() - self._demands_ns.get(demand, 0) < DEMAND_LASTS_S * 1e9:
                return demand
        return None

    def close(self) -> None:
        self._has_ended = True
        if self._thread is not None:
            self._wake.set()
            self._thread.join(CLOSE_TIMEOUT_S)

    def _send(self) -> None:
        if isinstance(self._store, Folder):
            self._exchange()
            return
        if self._thread is None:
            self._thread = threading.Thread(target=self._run, name="probe-weights", daemon=True)
            self._thread.start()
        self._wake.set()

    def _run(self) -> None:
        while not self._has_ended:
            self._wake.wait()
            self._wake.clear()
            self._exchange()
            if self._lines:
                self._wake.set()
            if not self._has_ended:
                time.sleep(REMOTE_PAUSE_S)
        self._exchange()

    def _exchange(self) -> None:
        with self._lock, contextlib.suppress(OSError):
            if self._must_poll:
                self._must_poll = False
                self._poll()
            if not self._has_run and (self._lines or self._to_announce):
                if not manifest.create_run(self._store):
                    manifest.upgrade_run(self._store)
                self._has_run = True
            for demand in list(self._to_announce):
                self._store.write(entries.DEMANDS[demand], b"%d" % time.time_ns())
                self._to_announce.discard(demand)
            while self._lines:
                self._write_lines()

    def _poll(self) -> None:
        """Most runs have not even the first file."""
        with contextlib.suppress(OSError, ValueError, DamagedFileError):
            for demand, key in entries.DEMANDS.items():
                self._demands_ns[demand] = int(self._store.read(key, 100))

    def _write_lines(self) -> None:
        """As many as the chunk has room for, and at least one."""
        lines: list[bytes] = []
        size = len(self._chunk)
        while len(lines) < len(self._lines) and size < CHUNK_BYTES:
            lines.append(self._lines[len(lines)])
            size += len(lines[-1])
        added = b"".join(lines)
        key = entries.chunk_key(self._name, self._number)
        if isinstance(self._store, Folder):
            self._store.append(key, len(self._chunk), added)
        else:
            self._store.write(key, self._chunk + added)
        for _ in lines:
            self._lines.popleft()
        self._num_waiting_bytes -= len(added)
        self._chunk += added
        if size >= CHUNK_BYTES:
            self._chunk = b""
            self._number += 1
