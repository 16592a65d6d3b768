"""What the person at the terminal sees during a launch, besides log lines: the ranks' output and a line of progress."""

import codecs
import contextlib
import functools
import logging
import re
import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from probe.storage.layout import DEFAULT_WORLD, RankFiles
from probe.utils.logs import get_logger

MAX_BYTES_PER_TURN = 1 << 20
# A longer line is shown in pieces.
MAX_LINE_LENGTH = 1 << 16
_CURSOR_UP = re.compile(r"\x1b\[\d*A")
_ERASE_LINE = "\r\x1b[K"


class Tail:
    """Follows a growing log file, as `tail -f` does."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = 0
        self._partial_line = ""
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def lines(self, *, to_the_end: bool) -> list[str]:
        """The lines added since the last call. With `to_the_end`, also a last one that has no newline."""
        text = self._partial_line + self._read(to_the_end)
        *lines, self._partial_line = text.split("\n")
        if self._partial_line and (to_the_end or len(self._partial_line) > MAX_LINE_LENGTH):
            lines.append(self._partial_line)
            self._partial_line = ""

        shown = []
        for line in lines:
            last_state = _last_state(line)
            if last_state.strip() or not _CURSOR_UP.search(line):
                shown.append(last_state)
        return shown

    def _read(self, to_the_end: bool) -> str:
        try:
            if self._path.stat().st_size <= self._offset:
                return ""
            with self._path.open("rb") as file:
                file.seek(self._offset)
                content = file.read(-1 if to_the_end else MAX_BYTES_PER_TURN)
        except OSError:
            return ""
        self._offset += len(content)
        return self._decoder.decode(content)


def _last_state(line: str) -> str:
    """Of a line that a progress bar has redrawn. Moving the cursor up would write over another rank's line."""
    in_place = _CURSOR_UP.sub("", line)
    return in_place.rstrip("\r").rpartition("\r")[2]


class Console:
    """Relays each rank's stdout and stderr with its rank in front, and keeps a progress line on a terminal."""

    def __init__(self, root: Path, num_ranks: int) -> None:
        self._root = root
        self._num_ranks = num_ranks
        self._started_at_s = time.monotonic()
        self._has_progress_line = False

    @contextlib.contextmanager
    def clearing_for_logs(self) -> Iterator[None]:
        """Meanwhile, each line that probe logs erases the progress line first."""
        with contextlib.ExitStack() as stack:
            for handler in get_logger("probe").handlers:
                handler.addFilter(self._clear_for_record)
                stack.callback(handler.removeFilter, self._clear_for_record)
            yield

    def show_output(self, *, to_the_end: bool = False) -> None:
        """Relay what the ranks have written since the last call."""
        for (rank, stream), tail in self._tails.items():
            if lines := tail.lines(to_the_end=to_the_end):
                self._write(stream, "".join(f"[rank {rank}] {line}\n" for line in lines))

    def progress(self, text: str) -> None:
        """Replace the progress line. Off a terminal there is none."""
        if sys.stderr is not None and sys.stderr.isatty():
            line = f"probe: {text}, {time.monotonic() - self._started_at_s:.0f} s"
            self._write("stderr", line[: shutil.get_terminal_size().columns - 1])
            self._has_progress_line = True

    def clear(self) -> None:
        """Erase the progress line."""
        if self._has_progress_line:
            self._has_progress_line = False
            self._write("stderr", _ERASE_LINE)

    @functools.cached_property
    def _tails(self) -> dict[tuple[int, str], Tail]:
        """Made at first use, so that a launch of too many ranks is refused at once."""
        tails = {}
        for rank in range(self._num_ranks):
            files = RankFiles(self._root, 0, DEFAULT_WORLD, rank)
            for stream in ("stdout", "stderr"):
                tails[rank, stream] = Tail(files.log(stream))
        return tails

    def _clear_for_record(self, record: logging.LogRecord) -> bool:
        self.clear()
        return True

    def _write(self, stream: str, text: str) -> None:
        self.clear()
        # A closed pipe, or an encoding that lacks a character, is no reason to end the training.
        with contextlib.suppress(OSError, ValueError, AttributeError):
            file = getattr(sys, stream)
            encoding = getattr(file, "encoding", None) or "utf-8"
            file.write(text.encode(encoding, "backslashreplace").decode(encoding))
            file.flush()
