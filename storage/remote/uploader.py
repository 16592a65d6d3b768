"""Uploads a rank's files from its spool, a local folder, to the run.

Whatever fails stays in the spool, and is tried again.
"""

import contextlib
import os
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from probe.storage.journal import frames
from probe.storage.layout import LOG_STREAMS, RankFiles
from probe.storage.parquet import parts
from probe.storage.remote.stores import Destination, Folder
from probe.storage.schema import TABLES
from probe.utils.errors import DamagedFileError

# The most that one request appends to a file.
PIECE_BYTES = 16 << 20
# A finished segment that went up in more pieces than this is uploaded again as one.
MAX_PIECES = 4

_OnProgress = Callable[[], None]


class Uploader:
    """Copies one rank's logs to `logs`, and moves its other files to `destination`. Either may be None."""

    def __init__(self, files: RankFiles, destination: Destination | None, logs: Destination | None = None) -> None:
        self._files = files
        self._keys = files.keys
        self._destination = destination
        self._logs = logs
        self._uploaded_bytes: dict[Path, int] = {}
        self._num_pieces: Counter[Path] = Counter()
        self._uploaded_manifest = b""

    def upload(self, on_progress: _OnProgress = lambda: None) -> None:
        """Upload all that is there now. Raises OSError."""
        if self._logs:
            for stream in LOG_STREAMS:
                self._append_new_bytes(self._keys.log(stream), self._logs, len, on_progress)
        destination = self._destination
        if destination is None:
            return
        # The manifest is read first and sent last, so that no ending arrives before its rows.
        manifest = b""
        if self._files.manifest.exists():
            manifest = self._files.manifest.read_bytes()
        self._move_folder("tensors", ".safetensors", destination, on_progress)
        self._move_folder("kernels", ".tar", destination, on_progress)
        # Journals go before parts: a segment that is compacted meanwhile is then found as a part.
        self._upload_journal(destination, on_progress)
        for first in self._files.stored_parts():
            if not self._files.segment(first).exists():
                self._move_part(first, destination)
                on_progress()
        if manifest and manifest != self._uploaded_manifest:
            destination.write(self._keys.manifest, manifest)
            self._uploaded_manifest = manifest

    def clear(self) -> None:
        """Remove what is left in the spool, after the last `upload` of a rank that has ended."""
        files = self._files
        if self._logs:
            for stream in LOG_STREAMS:
                files.log(stream).unlink(missing_ok=True)
        if self._destination:
            files.manifest.unlink(missing_ok=True)
        own_folders = map(files.folder, (*TABLES, "journal", "logs", "kernels"))
        for folder in (files.manifest.parent, *own_folders):
            # Other ranks may still be making theirs, so only this rank's own folders go.
            with contextlib.suppress(OSError):
                folder.rmdir()

    def _move_folder(self, top: str, suffix: str, destination: Destination, on_progress: _OnProgress) -> None:
        folder = self._keys.folder(top)
        for name in Folder(self._files.root).names(folder):
            if name.endswith(suffix) and not name.startswith("."):
                path = self._files.root / folder / name
                destination.upload(folder / name, path)
                path.unlink()
                on_progress()

    def _upload_journal(self, destination: Destination, on_progress: _OnProgress) -> None:
        segments = self._files.journal_segments()
        for segment in segments:
            key = self._keys.segment(segment)
            self._append_new_bytes(key, destination, frames.length_of_whole, on_progress)
            is_finished = segment < segments[-1]
            if is_finished and self._num_pieces[key] > MAX_PIECES:
                with contextlib.suppress(FileNotFoundError):
                    destination.join_pieces(key, self._files.segment(segment))
                del self._num_pieces[key]

    def _append_new_bytes(
        self, key: Path, target: Destination, usable_length: Callable[[bytes], int], on_progress: _OnProgress
    ) -> None:
        """Upload what a file has grown by. `usable_length` says how much of some new bytes may go."""
        try:
            file = (self._files.root / key).open("rb")
        except FileNotFoundError:
            return
        with file:
            size = os.fstat(file.fileno()).st_size
            offset = self._uploaded_bytes.get(key, 0)
            limit = PIECE_BYTES
            while offset < size:
                content = os.pread(file.fileno(), min(limit, size - offset), offset)
                length = usable_length(content)
                if length:
                    target.append(key, offset, content[:length])
                    offset += length
                    self._uploaded_bytes[key] = offset
                    self._num_pieces[key] += 1
                    on_progress()
                elif offset + limit < size:
                    limit *= 2  # the next frame is larger than a piece
                else:
                    return

    def _move_part(self, first: int, destination: Destination) -> None:
        """Upload a part, delete the journal segments that it replaces, and then remove it from the spool."""
        files = self._files
        try:
            num_segments = parts.count_segments(files, first)
        except DamagedFileError as error:
            raise OSError(str(error)) from None
        tables = [table for table in TABLES if files.part(table, first).exists()]
        for table in tables:
            destination.upload(self._keys.part(table, first), files.part(table, first))
        for segment in range(first, first + num_segments):
            key = self._keys.segment(segment)
            destination.delete(key)
            self._uploaded_bytes.pop(key, None)
            del self._num_pieces[key]
        for table in reversed(tables):
            files.part(table, first).unlink()
