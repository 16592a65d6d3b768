"""Where each file of a run lives, and how a file comes to appear whole or not at all."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

MANIFEST_NAME = "manifest.json"
DEFAULT_WORLD = "default"


def attempt_folder(root: Path, attempt: int) -> Path:
    return root / "manifest" / f"attempt={attempt}"


def findings_path(root: Path, attempt: int) -> Path:
    return root / "findings" / f"attempt={attempt}" / "findings.parquet"


def zoom_root(root: Path) -> Path:
    return root / "zoom"


@dataclass(frozen=True)
class RankFiles:
    """The files of one rank of one world in one attempt."""

    root: Path
    attempt: int
    world: str
    rank: int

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

    def log(self, stream: str) -> Path:
        return self.folder("logs") / f"{stream}.txt"

    def journal_segments(self) -> list[int]:
        return _numbers(self.folder("journal"), "*.journal")

    def stored_segments(self) -> list[int]:
        return _numbers(self.folder("steps"), "*.parquet")


def _numbers(folder: Path, pattern: str) -> list[int]:
    return sorted(int(path.stem) for path in folder.glob(pattern) if path.stem.isdecimal())


@contextmanager
def appearing(path: Path, *, exclusive: bool = False) -> Iterator[Path]:
    """Yield a hidden path to write, which then becomes `path`. If `exclusive`, raise FileExistsError, not replace."""
    path.parent.mkdir(parents=True, exist_ok=True)
    hidden = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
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
