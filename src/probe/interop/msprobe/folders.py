"""Finds the files of a dump, from whichever of its folders or files is given."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from probe.storage.manifest import MAX_WORLD_SIZE
from probe.utils.errors import ProbeError

ENTRY_FILES = ("dump.json", "debug.json")
MAX_DEPTH = 4
MAX_FOLDERS = 2_000_000
_MONITOR_FILE = re.compile(r"([a-z_]+?)_(?:step)?(\d{1,12})-(\d{1,12})\.csv")
_STEP = re.compile(r"step_?(\d{1,12})(?!\d)", re.IGNORECASE)
_RANK = re.compile(r"(?:^|-)rank_?(\d{1,7})(?!\d)", re.IGNORECASE)
_PROCESS = re.compile(r"proc(\d+)")
_LEFT_OUT = ("dump_tensor_data", "__MACOSX")


class Piece(NamedTuple):
    """One step's folder, or the monitors' files of some steps."""

    step: int
    folder: Path
    files: tuple[Path, ...]

    @property
    def is_monitor(self) -> bool:
        return self.files[0].suffix == ".csv"

    @property
    def names_rank(self) -> bool:
        return _RANK.search(self.folder.name) is not None

    @property
    def num_bytes(self) -> int:
        return sum(path.stat().st_size for path in self.files)


def holds_dump(path: Path) -> bool:
    return next(_pieces(path), None) is not None


def find(path: Path) -> dict[int, list[Piece]]:
    """By rank, in the order of the steps. Processes that have no rank are numbered in the order of their ids."""
    pieces = list(_pieces(path))
    if not pieces:
        raise ProbeError(f"{path} holds no dump.json, debug.json or monitor's CSV. Give a folder that msprobe wrote.")
    pieces = [each for each in pieces if not each.is_monitor] or pieces
    processes = sorted({int(found[1]) for each in pieces if (found := _PROCESS.fullmatch(each.folder.name))})
    by_rank: dict[int, dict[int, Piece]] = defaultdict(dict)
    for piece in sorted(pieces):
        rank, process = _RANK.search(piece.folder.name), _PROCESS.fullmatch(piece.folder.name)
        number = int(rank[1]) if rank else processes.index(int(process[1])) if process else 0
        if number >= MAX_WORLD_SIZE:
            raise ProbeError(f"{piece.folder} is past the limit of {MAX_WORLD_SIZE:,} ranks.")
        if (other := by_rank[number].setdefault(piece.step, piece)) is not piece:
            raise ProbeError(
                f"{path} holds several dumps, such as {other.folder} and {piece.folder}. Give one of them."
            )
    tops = {_top(each) for each in pieces}
    if len(tops) > 1 and processes:
        raise ProbeError(f"{path} holds several dumps, such as {min(tops)} and {max(tops)}. Give one of them.")
    return {number: list(by_rank[number].values()) for number in sorted(by_rank)}


def _top(piece: Piece) -> Path:
    return piece.folder.parent.parent if _STEP.match(piece.folder.parent.name) else piece.folder.parent


def _pieces(path: Path) -> Iterator[Piece]:
    top = Path(os.path.abspath(path.parent if path.is_file() and path.suffix in (".json", ".csv") else path))
    for count, (name, folders, files) in enumerate(os.walk(top)):
        folder = Path(name)
        if count > MAX_FOLDERS:
            raise ProbeError(f"{path} has over {MAX_FOLDERS:,} folders. Give the dump's own.")
        is_deep = len(folder.parts) - len(top.parts) >= MAX_DEPTH
        folders[:] = [] if is_deep else [each for each in folders if each not in _LEFT_OUT and each[0] != "."]
        if own := tuple(folder / each for each in ENTRY_FILES if each in files and (folder / each).is_file()):
            step = _STEP.match(folder.parent.name) or _STEP.match(folder.name)
            yield Piece(int(step[1]) if step else 0, folder, own)
        by_step: dict[int, list[Path]] = defaultdict(list)
        for found in filter(None, map(_MONITOR_FILE.fullmatch, sorted(files))):
            by_step[int(found[2])].append(folder / found[0])
        yield from (Piece(step, folder, tuple(paths)) for step, paths in by_step.items())


def kind_of(monitor_file: Path) -> str:
    found = _MONITOR_FILE.fullmatch(monitor_file.name)
    return found[1] if found else ""
