"""Where each file of a run lives, and how a file comes to appear whole or not at all."""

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
CLAIM_NAME = "group.json"
DEFAULT_WORLD = "default"
WORLD_NAME = "[A-Za-z][A-Za-z0-9_.-]{0,79}"
LOG_STREAMS = ("stdout", "stderr")
# The log that SIGTERM writes a stack to.
TERMINATED = "terminated"


def attempt_folder(attempt: int) -> Path:
    return Path("manifest", f"attempt={attempt}")


def world_folder(attempt: int, world: str) -> Path:
    return attempt_folder(attempt) / f"world={world}"


def findings_path(attempt: int) -> Path:
    return Path("findings", f"attempt={attempt}", "findings.parquet")


def numbers(names: Iterable[str], prefix: str, suffix: str) -> list[int]:
    pattern = re.compile(f"{re.escape(prefix)}([0-9]{{1,9}}){re.escape(suffix)}")
    return sorted({int(found[1]) for found in map(pattern.fullmatch, names) if found})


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
        return self.root / top / f"attempt={self.attempt}" / f"world={self.world}" / f"rank={self.rank}"

    @property
    def manifest(self) -> Path:
        return self.folder("manifest").with_name(f"rank={self.rank}.json")

    def segment(self, number: int) -> Path:
        return self.folder("journal") / f"{number:06d}.journal"

    def part(self, table: str, segment: int) -> Path:
        return self.folder(table) / f"{segment:06d}.parquet"

    def tensor(self, seq: int) -> Path:
        return self.folder("tensors") / f"{seq}.safetensors"

    def kernel_dump(self, seq: int) -> Path:
        return self.folder("kernels") / f"{seq}.tar"

    def log(self, stream: str) -> Path:
        return self.folder("logs") / f"{stream}.txt"

    def journal_segments(self) -> list[int]:
        return numbers((path.name for path in self.folder("journal").glob("*")), "", ".journal")

    def stored_parts(self) -> list[int]:
        return numbers((path.name for path in self.folder("steps").glob("*")), "", ".parquet")

    def unfinished_files(self) -> list[Path]:
        return [path for table in TABLES for path in self.folder(table).glob(".*")]


def hidden_beside(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.with_name(f".{path.name}.{uuid.uuid4().hex}")


@contextmanager
def appearing(path: Path, *, exclusive: bool = False) -> Iterator[Path]:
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
