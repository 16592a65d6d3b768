"""Journals how the memory of the process and of its device grows, for the day that either runs out."""

import contextlib
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Literal, NamedTuple

import psutil

from probe.storage import events
from probe.storage.journal.writer import Journal
from probe.worker_hooks.capture import stacks
from probe.worker_hooks.threads import Threads

# A row is written when the peak has risen by both of these, so a run of any length has a few hundred at most.
MIN_RISE_BYTES = 32 << 20
MIN_RISE_SHARE = 0.02
DEVICE_EVERY_S = 1.0


class Usage(NamedTuple):
    """In bytes."""

    used: int
    # What it could still get, and what there is in all.
    available: int
    total: int


class _Series:
    """Of the host or the device."""

    def __init__(self, journal: Journal, place: Literal["host", "device"]) -> None:
        self._journal = journal
        self._place = place
        self._peak = 0
        self._written: Usage | None = None
        # By the line that was running, how much the peak has risen since the last row.
        self._rises: Counter[str | None] = Counter()

    def add(self, usage: Usage, find_source: Callable[[], str | None] = lambda: None) -> None:
        written = self._written
        if usage.used > self._peak:
            if written is not None:
                self._rises[find_source()] += usage.used - self._peak
            self._peak = usage.used
        if written is not None and not _is_news(usage, written):
            return
        source = max(self._rises, key=self._rises.__getitem__, default=None)
        self._journal.event(events.Memory(self._place, *usage, source))
        self._rises.clear()
        self._written = usage._replace(used=self._peak)


def _is_news(usage: Usage, written: Usage) -> bool:
    has_risen = usage.used - written.used >= max(MIN_RISE_BYTES, MIN_RISE_SHARE * written.used)
    is_low = usage.available < events.Memory.LOW_SHARE * usage.total
    return has_risen or (is_low and usage.available < written.available // 2)


class MemoryWatch:
    """The host's is sampled from the background thread. The device's is read between steps, where a leak shows best."""

    def __init__(self, journal: Journal, known_stacks: stacks.Stacks, threads: Threads) -> None:
        self._stacks = known_stacks
        self._threads = threads
        self._process = psutil.Process()
        self._cgroup = limiting_cgroup(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))
        self._host = _Series(journal, "host")
        self._device = _Series(journal, "device")
        self._device_read_at = -DEVICE_EVERY_S

    def sample_host(self) -> None:
        with contextlib.suppress(OSError, psutil.Error):
            self._host.add(host_usage(self._process, self._cgroup), self._source)

    def sample_device(self, read: Callable[[], Usage | None], *, is_urgent: bool = False) -> None:
        now = time.monotonic()
        if now - self._device_read_at < DEVICE_EVERY_S and not is_urgent:
            return
        self._device_read_at = now
        if usage := read():
            self._device.add(usage)

    def _source(self) -> str | None:
        stack = stacks.walk(stacks.frames_of_other_threads().get(self._threads.stepping_ident))
        return self._stacks.describe_frames(stack)[1]


def limiting_cgroup(membership: Path, root: Path) -> Path | None:
    """Of this process's cgroup (version 2) and those above it, the one with the lowest memory limit."""
    limits = {}
    with contextlib.suppress(OSError):
        own = root / membership.read_text().rpartition("0::/")[2].strip()
        for folder in (own, *own.parents):
            with contextlib.suppress(OSError, ValueError):  # it has no such file, or no limit
                limits[folder] = int((folder / "memory.max").read_text())
    return min(limits, key=limits.__getitem__, default=None)


def host_usage(process: psutil.Process, cgroup: Path | None) -> Usage:
    host = psutil.virtual_memory()
    usage = Usage(process.memory_info().rss, host.available, host.total)
    if cgroup is None:
        return usage
    with contextlib.suppress(ValueError, KeyError):  # its limit has been lifted
        limit = int((cgroup / "memory.max").read_text())
        counts = dict(map(str.split, (cgroup / "memory.stat").read_text().splitlines()))
        # The kernel drops cached files before it kills.
        held = int((cgroup / "memory.current").read_text()) - int(counts["active_file"]) - int(counts["inactive_file"])
        return Usage(usage.used, max(0, min(usage.available, limit - held)), min(usage.total, limit))
    return usage
