"""Takes files from ranks that can't see the launching host's folder, and writes them there."""

from pathlib import Path
from typing import Any

import ray

from probe.storage.remote.stores import Folder
from probe.storage.remote.uploader import PIECE_BYTES

TIMEOUT_S = 20.0


class FileReceiver:
    """An actor on the launching host. It holds no state, so Ray can start it again."""

    def __init__(self, root: Path) -> None:
        self._folder = Folder(root)

    def write(self, key: Path, content: bytes) -> None:
        self._folder.write(key, content)

    def append(self, key: Path, offset: int, content: bytes) -> None:
        self._folder.append(key, offset, content)

    def rename(self, key: Path, new_key: Path) -> None:
        self._folder.rename(key, new_key)

    def delete(self, key: Path) -> None:
        self._folder.delete(key)


class FileReceiverClient:
    """A rank's handle on the `FileReceiver`, as a destination for its `Uploader`. Each failure is an `OSError`."""

    def __init__(self, file_receiver: Any) -> None:
        self._file_receiver = file_receiver
        self._pending: Any = None

    def write(self, key: Path, content: bytes) -> None:
        self._call("write", key, content)

    def upload(self, key: Path, source: Path) -> None:
        """Send a file in pieces, under a hidden name until it is complete."""
        hidden = key.with_name(f".{key.name}")
        self._call("delete", hidden)
        with source.open("rb") as file:
            while content := file.read(PIECE_BYTES):
                offset = file.tell() - len(content)
                self._call("append", hidden, offset, content)
        self._call("rename", hidden, key)

    def append(self, key: Path, offset: int, content: bytes) -> None:
        self._call("append", key, offset, content)

    def join_pieces(self, key: Path, source: Path) -> None:
        """Nothing to join: `append` has added each piece to the one file."""

    def delete(self, key: Path) -> None:
        self._call("delete", key)

    def _call(self, method: str, *args: Any) -> None:
        """One call is in flight at a time, even after a timeout: pending calls would pile up in memory."""
        if self._pending is not None:
            ready, _ = ray.wait([self._pending], timeout=TIMEOUT_S)
            if not ready:
                raise OSError("the launching host does not answer")
        self._pending = getattr(self._file_receiver, method).remote(*args)
        try:
            ray.get(self._pending, timeout=TIMEOUT_S)
        except ray.exceptions.RayTaskError as error:
            raise OSError(str(error.cause)) from None
        except ray.exceptions.RayError:
            raise OSError("the launching host does not answer") from None
