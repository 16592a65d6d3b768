"""Finishes the files of a rank whose process could not."""

import contextlib
import os
import time

from probe.storage import manifest
from probe.storage.layout import RankFiles
from probe.storage.manifest import Ending, RankManifest
from probe.storage.parquet import compactor, parts
from probe.storage.remote.stores import Folder
from probe.utils.errors import DamagedFileError

# A killed process may take a moment to go, and must not write to a journal that is being compacted.
EXIT_TIMEOUT_S = 10.0
# What marks the line that tells why a process died, the best first.
_FATAL_MARKERS = ("what():", "Fatal Python error")
_LOG_TAIL_BYTES = 20_000


def finish_dead_rank(files: RankFiles, ending: Ending, blank: RankManifest) -> None:
    """Store `ending` for a rank, unless it has stored one itself, and compact its journal.

    `blank` stands in if the rank never got as far as writing a manifest.
    """
    _wait_for_exit(_read_manifest(files, blank))
    rank = _read_manifest(files, blank)
    if rank.ending.state == "running":
        reason = ending.error or None
        if reason is None and ending.state == "died":
            reason = manifest.redact(_fatal_log_line(files))
        rank.ending = ending.model_copy(update={"error": reason})
        rank.num_segments = _count_segments(files)
        manifest.write_rank(files, rank)
    compactor.compact_remaining(files)


def _read_manifest(files: RankFiles, blank: RankManifest) -> RankManifest:
    if not files.manifest.exists():
        return blank
    return manifest.read_rank(Folder(files.root), files)


def _wait_for_exit(rank: RankManifest) -> None:
    deadline_s = time.monotonic() + EXIT_TIMEOUT_S
    while rank.process_is_alive() and time.monotonic() < deadline_s:
        time.sleep(0.01)


def _count_segments(files: RankFiles) -> int:
    count = max(files.journal_segments(), default=-1) + 1
    if stored := files.stored_parts():
        with contextlib.suppress(DamagedFileError):
            count = max(count, stored[-1] + parts.count_segments(files, stored[-1]))
    return count


def _fatal_log_line(files: RankFiles) -> str | None:
    """The line of a dead rank's log that best tells why it died."""
    try:
        with files.log("stderr").open("rb") as log:
            size = log.seek(0, os.SEEK_END)
            log.seek(max(0, size - _LOG_TAIL_BYTES))
            lines = log.read().decode(errors="replace").splitlines()
    except OSError:
        return None
    for marker in _FATAL_MARKERS:
        for line in reversed(lines):
            if marker in line:
                return line.strip()[:300]
    return None
