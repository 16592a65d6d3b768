"""Finishes the files of a rank whose process could not."""

import contextlib
import os
import time

from probe.storage import fatal_errors, manifest
from probe.storage.layout import RankFiles
from probe.storage.manifest import Ending, RankManifest
from probe.storage.parquet import compactor, parts
from probe.storage.remote.stores import Folder
from probe.utils.errors import DamagedFileError

# A killed process may take a moment to go, and must not write to a journal that is being compacted.
EXIT_TIMEOUT_S = 10.0
# C++ prints this before the text of an exception that nothing has caught.
_UNCAUGHT = "what():"
_LOG_TAIL_BYTES = 20_000


def finish_dead_rank(files: RankFiles, ending: Ending, blank: RankManifest) -> None:
    """Store `ending` for a rank, unless it has stored one itself, and compact its journal.

    `blank` stands in if the rank never got as far as writing a manifest.
    """
    _wait_for_exit(_read_manifest(files, blank))
    rank = _read_manifest(files, blank)
    if rank.ending.state == "running":
        rank.ending = _from_log(files, ending) if ending.state == "died" and not ending.error else ending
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


def _from_log(files: RankFiles, ending: Ending) -> Ending:
    """A launched rank's `faulthandler` writes to its log."""
    try:
        with files.log("stderr").open("rb") as log:
            size = log.seek(0, os.SEEK_END)
            log.seek(max(0, size - _LOG_TAIL_BYTES))
            text = log.read().decode(errors="replace")
    except OSError:
        return ending
    logged = fatal_errors.fatal_ending(text) or fatal_errors.ending_by("SIGKILL", "")
    uncaught = [line.strip()[:300] for line in text.splitlines() if _UNCAUGHT in line]
    if uncaught:
        logged.error = manifest.redact(f"{logged.signal}, {uncaught[-1]}")
    return logged.model_copy(update={"time_ns": ending.time_ns})
