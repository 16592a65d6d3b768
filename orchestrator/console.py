"""What the person at the terminal sees during a launch: the ranks' output, findings, and a line of progress."""

import codecs
import contextlib
import re
import shutil
import sys
import time
from pathlib import Path

from probe.storage.layout import DEFAULT_WORLD, RankFiles
from probe.utils.formatting import printable

MAX_BYTES_PER_TURN = 1 << 20
# A longer line is shown in pieces.
MAX_LINE_LENGTH = 1 << 16
_CURSOR_UP = re.compile(r"\x1b\[\d*A")


class Tail:
    def __init__(self, path: Path) -> None:
        self._path, self._offset, self._rest = path, 0, ""
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def lines(self, *, to_the_end: bool) -> list[str]:
        with contextlib.suppress(OSError):
            if self._path.stat().st_size > self._offset:
                with self._path.open("rb") as file:
                    file.seek(self._offset)
                    raw = file.read(-1 if to_the_end else MAX_BYTES_PER_TURN)
                self._offset += len(raw)
                self._rest += self._decoder.decode(raw)
        *lines, self._rest = self._rest.split("\n")
        if self._rest and (to_the_end or len(self._rest) > MAX_LINE_LENGTH):
            lines, self._rest = [*lines, self._rest], ""
        # A progress bar redraws its line, and only its last state is worth showing. One that moves the cursor up
        # would write over another rank's line.
        shown = ((line, _CURSOR_UP.sub("", line).rstrip("\r").rpartition("\r")[2]) for line in lines)
        return [last for line, last in shown if last.strip() or not _CURSOR_UP.search(line)]


class Console:
    def __init__(self, root: Path, num_ranks: int) -> None:
        self._tails = {
            (rank, stream): Tail(RankFiles(root, 0, DEFAULT_WORLD, rank).log(stream))
            for rank in range(num_ranks)
            for stream in ("stdout", "stderr")
        }
        self._started_at_s = time.monotonic()
        self._has_progress_line = False

    def show_output(self, *, to_the_end: bool = False) -> None:
        for (rank, stream), tail in self._tails.items():
            if lines := tail.lines(to_the_end=to_the_end):
                self._write(stream, "".join(f"[rank {rank}] {line}\n" for line in lines))

    def say(self, message: str) -> None:
        self._write("stderr", f"probe: {printable(message)}\n")

    def progress(self, text: str) -> None:
        if sys.stderr is not None and sys.stderr.isatty():
            line = f"probe: {text}, {time.monotonic() - self._started_at_s:.0f} s"
            self._write("stderr", line[: shutil.get_terminal_size().columns - 1])
            self._has_progress_line = True

    def clear(self) -> None:
        if self._has_progress_line:
            self._has_progress_line = False
            self._write("stderr", "\r\x1b[K")

    def _write(self, stream: str, text: str) -> None:
        self.clear()
        # A closed pipe or a narrow encoding is no reason to end the training.
        with contextlib.suppress(OSError, ValueError, AttributeError):
            file = getattr(sys, stream)
            encoding = getattr(file, "encoding", None) or "utf-8"
            file.write(text.encode(encoding, "backslashreplace").decode(encoding))
            file.flush()
