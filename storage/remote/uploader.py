"""Ships a rank's files from its spool to the run. Whatever fails stays in the spool, and is tried again."""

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

PIECE_BYTES = 16 << 20
MAX_PIECES = 4


class Uploader:
    def __init__(self, files: RankFiles, destination: Destination | None, logs: Destination | None = None) -> None:
        self._files, self._keys = files, files.keys
        self._destination, self._logs = destination, logs
        self._shipped_bytes: dict[Path, int] = {}
        self._num_pieces: Counter[Path] = Counter()
        self._manifest = b""

    def ship(self, on_progress: Callable[[], None] = lambda: None) -> None:
        """All that is there now. The manifest is read first and sent last, so that no ending outruns its rows."""
        files, keys, destination = self._files, self._keys, self._destination
        for stream in LOG_STREAMS if self._logs else ():
            self._append(keys.log(stream), self._logs, len, on_progress)
        if destination is None:
            return
        manifest = files.manifest.read_bytes() if files.manifest.exists() else b""
        for top, suffix in (("tensors", ".safetensors"), ("kernels", ".tar")):
            for name in Folder(files.root).names(keys.folder(top)):
                if name.endswith(suffix) and not name.startswith("."):
                    self._move(keys.folder(top) / name)
                    on_progress()
        # Journals go first: one that is sealed meanwhile is then found as a part.
        segments = files.journal_segments()
        for segment in segments:
            key = keys.segment(segment)
            self._append(key, destination, frames.length_of_whole, on_progress)
            if segment < segments[-1] and self._num_pieces[key] > MAX_PIECES:
                with contextlib.suppress(FileNotFoundError):
                    destination.join_pieces(key, files.segment(segment))
                del self._num_pieces[key]
        for first in files.stored_parts():
            if not files.segment(first).exists():
                self._ship_part(first, destination)
                on_progress()
        if manifest and manifest != self._manifest:
            destination.write(keys.manifest, manifest)
            self._manifest = manifest

    def clear(self) -> None:
        """After the last `ship` of a rank that has ended."""
        files = self._files
        shipped = [files.log(stream) for stream in LOG_STREAMS if self._logs]
        for path in [*shipped, *([files.manifest] if self._destination else [])]:
            path.unlink(missing_ok=True)
        for folder in (files.manifest.parent, *map(files.folder, (*TABLES, "journal", "logs", "kernels"))):
            # Other ranks may still be making theirs, so only this rank's own folders go.
            with contextlib.suppress(OSError):
                folder.rmdir()

    def _append(
        self, key: Path, target: Destination | None, usable: Callable[[bytes], int], on_progress: Callable[[], None]
    ) -> None:
        try:
            file = (self._files.root / key).open("rb")
        except FileNotFoundError:
            return
        with file:
            size, limit = os.fstat(file.fileno()).st_size, PIECE_BYTES
            while target and (offset := self._shipped_bytes.get(key, 0)) < size:
                content = os.pread(file.fileno(), min(limit, size - offset), offset)
                if length := usable(content):
                    target.append(key, offset, content[:length])
                    self._shipped_bytes[key] = offset + length
                    self._num_pieces[key] += 1
                    on_progress()
                elif offset + limit < size:
                    limit *= 2
                else:
                    return

    def _ship_part(self, first: int, destination: Destination) -> None:
        files, keys = self._files, self._keys
        try:
            num_segments = parts.count_segments(files, first)
        except DamagedFileError as error:
            raise OSError(str(error)) from None
        tables = [table for table in TABLES if files.part(table, first).exists()]
        for table in tables:
            destination.upload(keys.part(table, first), files.part(table, first))
        for segment in range(first, first + num_segments):
            destination.delete(keys.segment(segment))
            self._shipped_bytes.pop(keys.segment(segment), None)
            del self._num_pieces[keys.segment(segment)]
        for table in reversed(tables):
            files.part(table, first).unlink()

    def _move(self, key: Path) -> None:
        assert self._destination is not None
        self._destination.upload(key, self._files.root / key)
        (self._files.root / key).unlink()
