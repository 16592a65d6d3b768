"""Finishes the files of a rank whose process could not."""

import contextlib
import time

from probe.storage import manifest
from probe.storage.layout import RankFiles
from probe.storage.manifest import Ending, RankManifest
from probe.storage.parquet import compactor, parts
from probe.storage.remote.stores import Folder
from probe.utils.errors import DamagedFileError

# A killed process may take a moment to go, and must not write to a journal that is being sealed.
EXIT_PATIENCE_S = 10.0
_FATAL = ("what():", "Fatal Python error")


def close_for(files: RankFiles, ending: Ending, blank: RankManifest) -> None:
    """`blank` stands in if the rank never got as far as writing a manifest. An ending of its own stays."""

    def read() -> RankManifest:
        return manifest.read_rank(Folder(files.root), files) if files.manifest.exists() else blank

    found, deadline_s = read(), time.monotonic() + EXIT_PATIENCE_S
    while found.process_is_alive() and time.monotonic() < deadline_s:
        time.sleep(0.01)
    found = read()
    if found.ending.state == "running":
        reason = ending.error or (manifest.redact(_last_words(files)) if ending.state == "died" else None)
        found.ending, found.num_segments = ending.model_copy(update={"error": reason}), _count_segments(files)
        manifest.write_rank(files, found)
    compactor.seal_the_rest(files)


def _count_segments(files: RankFiles) -> int:
    count = max(files.journal_segments(), default=-1) + 1
    for first in files.stored_parts()[-1:]:
        with contextlib.suppress(DamagedFileError):
            count = max(count, first + parts.count_segments(files, first))
    return count


def _last_words(files: RankFiles) -> str | None:
    """The line of a dead rank's log that best tells why it died."""
    with contextlib.suppress(OSError), files.log("stderr").open("rb") as log:
        log.seek(max(0, log.seek(0, 2) - 20_000))
        lines = log.read().decode(errors="replace").splitlines()
        return next((line.strip()[:300] for word in _FATAL for line in reversed(lines) if word in line), None)
    return None
