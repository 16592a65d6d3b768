"""Finishes the files of a rank whose process could not."""

import contextlib
import time

from . import manifest, parts
from .layout import RankFiles
from .manifest import Ending, RankManifest

# A killed process may take a moment to go, and must not write to a journal that is being sealed.
EXIT_PATIENCE_S = 10.0
_FATAL = ("what():", "Fatal Python error")


def close_for(files: RankFiles, ending: Ending, blank: RankManifest) -> None:
    """`blank` stands in if the rank never got as far as writing a manifest. An ending of its own stays."""
    found = manifest.read_rank(files) if files.manifest.exists() else blank
    deadline_s = time.monotonic() + EXIT_PATIENCE_S
    while found.process_is_alive() and time.monotonic() < deadline_s:
        time.sleep(0.01)
    found = manifest.read_rank(files) if files.manifest.exists() else blank
    segments = files.journal_segments()
    if found.ending.state == "running":
        found.ending = ending
        found.num_segments = max([*segments, *files.stored_segments()], default=-1) + 1
        manifest.write_rank(files, found)
    for segment in segments:
        parts.seal(files, segment)


def last_words(files: RankFiles) -> str | None:
    """The line of a dead rank's log that best tells why it died."""
    with contextlib.suppress(OSError), files.log("stderr").open("rb") as log:
        log.seek(max(0, log.seek(0, 2) - 20_000))
        lines = log.read().decode(errors="replace").splitlines()
        return next((line.strip()[:300] for word in _FATAL for line in reversed(lines) if word in line), None)
    return None
