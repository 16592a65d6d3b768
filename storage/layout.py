"""The path of each file of a run, and how to write a file atomically."""

import os
import re
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from probe.storage.schema import TABLES

MANIFEST = Path("manifest.json")
ZOOM = Path("zoom")
TENSORBOARD = Path("tensorboard")
UNRANKED_PREFIX = ".unranked-"
CLAIM_NAME = "group.json"
DEFAULT_WORLD = "default"
WORLD_NAME = "[A-Za-z][A-Za-z0-9_.-]{0,79}"
LOG_STREAMS = ("stdout", "stderr")
# The logs that SIGTERM and a fatal error write a stack to.
TERMINATED = "terminated"
FATAL_ERROR = "fatal"
# Holds the ending of a Ray actor between two calls, and is empty during one.
IDLE = "idle"


def attempt_folder(attempt: int) -> Path:
    """The folder of an attempt's manifests."""
    return Path("manifest", f"attempt={attempt}")


def world_folder(attempt: int, world: str) -> Path:
    """The folder of a world's manifests."""
    return attempt_folder(attempt) / f"world={world}"


def findings_path(attempt: int) -> Path:
    return Path("findings", f"attempt={attempt}", "findings.parquet")


def numbers(names: Iterable[str], prefix: str, suffix: str) -> list[int]:
    """The numbers of the names that are `prefix`, a number and `suffix`, in order."""
    pattern = re.compile(f"{re.escape(prefix)}([0-9]{{1,9}}){re.escape(suffix)}")
    return sorted({int(match[1]) for match in map(pattern.fullmatch, names) if match})


@dataclass(frozen=True)
class RankFiles:
    """The files of one rank of one world in one attempt."""

    root: Path
    attempt: int
    world: str
    rank: int

    @property
    def keys(self) -> "RankFiles":
        """The same paths, relative to the run."""
        return replace(self, root=Path())

    def folder(self, top: str) -> Path:
        """This rank's folder below one of the run's top folders, such as `records` or `journal`."""
        return self.root / top / f"attempt={self.attempt}" / f"world={self.world}" / f"rank={self.rank}"

    @property
    def manifest(self) -> Path:
        return self.folder("manifest").with_name(f"rank={self.rank}.json")

    def segment(self, number: int) -> Path:
        return self.folder("journal") / f"{number:06d}.journal"

    def part(self, table: str, segment: int) -> Path:
        """One table of the part that begins with `segment`."""
        return self.folder(table) / f"{segment:06d}.parquet"

    def tensor(self, seq: int) -> Path:
        return self.folder("tensors") / f"{seq}.safetensors"

    def kernel_dump(self, seq: int) -> Path:
        return self.folder("kernels") / f"{seq}.tar"

    def log(self, stream: str) -> Path:
        return self.folder("logs") / f"{stream}.txt"

    def journal_segments(self) -> list[int]:
        """The numbers of the segments that are in the journal now."""
        return numbers(self._file_names("journal"), "", ".journal")

    def stored_parts(self) -> list[int]:
        """The first segment of each complete Parquet part."""
        return numbers(self._file_names("steps"), "", ".parquet")

    def unfinished_files(self) -> list[Path]:
        """The hidden files of parts whose writing was never completed."""
        paths: list[Path] = []
        for table in TABLES:
            paths += self.folder(table).glob(".*")
        return paths

    def _file_names(self, top: str) -> list[str]:
        return [path.name for path in self.folder(top).glob("*")]


def hidden_beside(path: Path) -> Path:
    """A new hidden name in the folder of `path`. The folder is created if need be."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.with_name(f".{path.name}.{uuid.uuid4().hex}")


@contextmanager
def atomic_write(path: Path, *, exclusive: bool = False) -> Iterator[Path]:
    """Yield a hidden path to write, which then becomes `path`. If `exclusive`, raise FileExistsError, not replace."""
    hidden = hidden_beside(path)
    try:
        yield hidden
        if exclusive:
            _move_unless_taken(hidden, path)
        else:
            hidden.replace(path)
    finally:
        hidden.unlink(missing_ok=True)


def _move_unless_taken(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except FileExistsError:
        raise
    except OSError:  # a file system without hard links
        target.touch(exist_ok=False)
        source.replace(target)
