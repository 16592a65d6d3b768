"""Where a run is kept: a folder, or whatever `pyarrow.fs` can reach. Files are named by paths relative to the run."""

import contextlib
import hashlib
import os
import re
import shutil
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any, Protocol
from urllib.parse import unquote, urlsplit

import pyarrow as pa
import pyarrow.fs

from probe.storage import layout
from probe.utils import paths
from probe.utils.errors import DamagedFileError, ProbeError

# On these, a file appears only once its upload is complete, and folders need no making.
_OBJECT_STORES = ("s3", "gcs", "abfs")
_URI = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://")
_COPY_BYTES = 8 << 20


class Destination(Protocol):
    """What a rank can upload its files to. Each call may be repeated, and fails with OSError."""

    def write(self, key: Path, content: bytes) -> None:
        """Write a file, which appears whole or not at all."""

    def upload(self, key: Path, source: Path) -> None:
        """Like `write`, from a local file and in bounded memory."""

    def append(self, key: Path, offset: int, content: bytes) -> None:
        """Add bytes to a file that has `offset` bytes so far."""

    def join_pieces(self, key: Path, source: Path) -> None:
        """After the last `append`: where each has made a file of its own, replace those by `source`."""

    def delete(self, key: Path) -> None:
        """Delete a file, with all that was appended to it."""


class Store(ABC):
    """The place that holds a run. It is a `Destination` that can also be read. A key is a path relative to the run."""

    #: What users see of it: a folder, or a URI without credentials and options.
    path: Path | str

    def __str__(self) -> str:
        return str(self.path)

    def name(self, key: Path) -> str:
        """How messages name a file."""
        return f"{self}/{key.as_posix()}"

    def spool(self, name: str) -> Path:
        """Where files wait on a host that can't write here directly. A manifest can choose only among this run's."""
        parent = os.environ.get("PROBE_SPOOL") or paths.cache_folder()
        run_digest = hashlib.sha256(os.fsencode(str(self))).hexdigest()[:16]
        if not re.fullmatch("[0-9a-f]{32}", name):
            name = "unknown"
        return Path(parent, run_digest, name).absolute()

    def read(self, key: Path, max_bytes: int, start: int = 0) -> bytes:
        """A file's content from `start` on. One larger than `max_bytes` counts as damaged, and is not read."""
        with self.open(key) as file:
            if file.size() > max_bytes:
                raise DamagedFileError(f"{self.name(key)} is larger than the limit of {max_bytes >> 20} MiB")
            if start:
                file.seek(min(start, file.size()))
            return file.read()

    @abstractmethod
    def names(self, folder: Path) -> list[str]:
        """The sorted names of the files and folders in `folder`. The list is empty if that does not exist."""

    @abstractmethod
    def exists(self, key: Path) -> bool: ...

    @abstractmethod
    def open(self, key: Path) -> pa.NativeFile: ...

    @abstractmethod
    def locate(self, key: Path) -> tuple[pyarrow.fs.FileSystem, str]:
        """A file's file system and path, as pyarrow takes them."""

    @abstractmethod
    def create(self, key: Path, content: bytes) -> bool:
        """Like `write`, but returns False rather than replace a file."""

    @abstractmethod
    def write(self, key: Path, content: bytes) -> None: ...

    @abstractmethod
    def upload(self, key: Path, source: Path) -> None: ...

    @abstractmethod
    def append(self, key: Path, offset: int, content: bytes) -> None: ...

    @abstractmethod
    def join_pieces(self, key: Path, source: Path) -> None: ...

    @abstractmethod
    def delete(self, key: Path) -> None: ...


class Folder(Store):
    """A run in a folder that this host has mounted. No link is followed out of it."""

    path: Path

    def __init__(self, path: Path) -> None:
        self.path = path

    def names(self, folder: Path) -> list[str]:
        try:
            return sorted(os.listdir(self.inside(folder)))
        except (FileNotFoundError, NotADirectoryError):
            return []

    def exists(self, key: Path) -> bool:
        return (self.path / key).exists()

    def open(self, key: Path) -> pa.NativeFile:
        return pa.OSFile(self.locate(key)[1])

    def locate(self, key: Path) -> tuple[pyarrow.fs.FileSystem, str]:
        path = self.inside(key)
        if not path.is_file():
            if path.exists():
                raise OSError("it is not a plain file")  # opening a pipe would block
            raise FileNotFoundError("it does not exist")
        return pyarrow.fs.LocalFileSystem(), str(path)

    def create(self, key: Path, content: bytes) -> bool:
        if self.exists(key):
            return False
        try:
            with layout.atomic_write(self.inside(key), exclusive=True) as hidden:
                hidden.write_bytes(content)
        except FileExistsError:
            return False
        return True

    def write(self, key: Path, content: bytes) -> None:
        with layout.atomic_write(self.inside(key)) as hidden:
            hidden.write_bytes(content)

    def upload(self, key: Path, source: Path) -> None:
        with layout.atomic_write(self.inside(key)) as hidden:
            shutil.copyfile(source, hidden)

    def append(self, key: Path, offset: int, content: bytes) -> None:
        path = self.inside(key)
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            file.seek(offset)
            file.write(content)

    def join_pieces(self, key: Path, source: Path) -> None:
        """Nothing to do, since `append` grows one file."""

    def rename(self, key: Path, new_key: Path) -> None:
        self.inside(key).replace(self.inside(new_key))

    def delete(self, key: Path) -> None:
        self.inside(key).unlink(missing_ok=True)

    def inside(self, key: Path) -> Path:
        """The full path of `key`. Raises PermissionError if that leads out of the folder."""
        path = self.path / key
        root = os.path.join(os.path.realpath(self.path), "")
        if not os.path.join(os.path.realpath(path), "").startswith(root):
            raise PermissionError("it leads out of the run, by a link. Copy the run with its links resolved")
        return path


class Remote(Store):
    """A run at a URI, as a rule in an object store.

    Objects can't grow, so what is appended at an offset becomes the object `NAME.OFFSET`.
    """

    path: str

    def __init__(self, uri: str, inner: PurePosixPath | None = None) -> None:
        self._uri = uri
        self._inner = inner
        self.path = without_secrets(uri).rstrip("/")
        if inner:
            self.path += f"/{inner}"
        try:
            self._fs, root = pyarrow.fs.FileSystem.from_uri(uri)
        except (OSError, ValueError, pa.ArrowException) as error:
            reason = "pyarrow does not understand it" if isinstance(error, ValueError) else _reason(error)
            raise ProbeError(
                f"can't open {self}: {reason}. Write it as s3://BUCKET/FOLDER, with any special characters "
                "percent-encoded, and with ?region=... or ?endpoint_override=... if the store needs them."
            ) from None
        self._root = PurePosixPath(root, inner or "")

    def __reduce__(self) -> tuple[Any, ...]:
        return Remote, (self._uri, self._inner)

    def below(self, key: Path) -> "Remote":
        return Remote(self._uri, PurePosixPath(self._inner or "", key))

    def names(self, folder: Path) -> list[str]:
        selector = pyarrow.fs.FileSelector(self._full(folder), allow_not_found=True)
        with _as_os_error():
            return sorted(info.base_name for info in self._fs.get_file_info(selector))

    def exists(self, key: Path) -> bool:
        with _as_os_error():
            return self._fs.get_file_info(self._full(key)).is_file

    def open(self, key: Path) -> pa.NativeFile:
        with _as_os_error():
            return self._fs.open_input_file(self._full(key))

    def locate(self, key: Path) -> tuple[pyarrow.fs.FileSystem, str]:
        return self._fs, self._full(key)

    def create(self, key: Path, content: bytes) -> bool:
        """pyarrow has no conditional upload, so of two at the same moment both succeed."""
        is_new = not self.exists(key)
        if is_new:
            self.write(key, content)
        return is_new

    def write(self, key: Path, content: bytes) -> None:
        with self._atomic_stream(key) as stream:
            stream.write(content)

    def upload(self, key: Path, source: Path) -> None:
        with source.open("rb") as file, self._atomic_stream(key) as stream:
            shutil.copyfileobj(file, stream, _COPY_BYTES)

    def append(self, key: Path, offset: int, content: bytes) -> None:
        if offset:
            key = key.with_name(f"{key.name}.{offset}")
        self.write(key, content)

    def join_pieces(self, key: Path, source: Path) -> None:
        self.upload(key, source)
        self._delete_from(key, f"{key.name}.")

    def delete(self, key: Path) -> None:
        self._delete_from(key, key.name)

    def _delete_from(self, key: Path, prefix: str) -> None:
        for name in self.names(key.parent):
            if name.startswith(prefix):
                with contextlib.suppress(FileNotFoundError), _as_os_error():
                    self._fs.delete_file(self._full(key.with_name(name)))

    def _full(self, key: Path) -> str:
        return str(self._root / key.as_posix())

    @contextlib.contextmanager
    def _atomic_stream(self, key: Path) -> Iterator[pa.NativeFile]:
        """Yield a stream whose content becomes visible as `key` only once it is complete."""
        with _as_os_error():
            if self._fs.type_name in _OBJECT_STORES:
                with self._fs.open_output_stream(self._full(key), compression=None) as stream:
                    yield stream
                return
            hidden = key.with_name(f".{key.name}.{uuid.uuid4().hex}")
            self._fs.create_dir(self._full(key.parent))
            with self._fs.open_output_stream(self._full(hidden), compression=None) as stream:
                yield stream
            self._fs.move(self._full(hidden), self._full(key))


def at(address: str | os.PathLike[str]) -> Store:
    """The store at a path or a URI."""
    text = os.fsdecode(address)
    if text.startswith("file://"):
        text = _path_of_file_uri(text)
    if _URI.match(text):
        return Remote(text)
    if text.startswith(("s3:/", "gs:/")):
        raise ProbeError(
            f"{without_secrets(text)!r} is no folder. Give a URI as text: a Path drops one of its slashes."
        )
    return Folder(paths.expanded(text).absolute())


def _path_of_file_uri(uri: str) -> str:
    try:
        return unquote(urlsplit(uri).path, errors="surrogateescape")
    except ValueError:
        raise ProbeError(f"{without_secrets(uri)!r:.200} is no valid URI. Give the folder's path.") from None


def below(store: Store, key: Path) -> Store:
    """The store of a run that lies inside another, as that of `zoom` does."""
    if isinstance(store, Remote):
        return store.below(key)
    return Folder(Folder(Path(store.path)).inside(key))


def without_secrets(uri: str) -> str:
    """A URI without its credentials and options. A password may hold a slash, so all up to the last @ goes."""
    return re.sub(r"(?s)(:/+)(?:.*@)?([^?#]*).*", r"\1\2", uri, count=1)


def _reason(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:300].rstrip(".")


@contextlib.contextmanager
def _as_os_error() -> Iterator[None]:
    try:
        yield
    except pa.ArrowException as error:
        raise OSError(_reason(error)) from None
