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
_SKIPPED_FOLDERS = ("dump_tensor_data", "__MACOSX")


class StepFiles(NamedTuple):
    """One rank's files of one step, or its monitor's files of the steps from `step` on."""

    step: int
    folder: Path
    files: tuple[Path, ...]

    @property
    def is_monitor(self) -> bool:
        return self.files[0].suffix == ".csv"

    @property
    def names_rank(self) -> bool:
        """Whether the folder is named for a rank, as in a distributed job."""
        return _RANK.search(self.folder.name) is not None

    @property
    def num_bytes(self) -> int:
        return sum(path.stat().st_size for path in self.files)


def holds_dump(path: Path) -> bool:
    """Whether there is any file of a dump at `path`, or a few folders below it."""
    return next(_walk(path), None) is not None


def find(path: Path) -> dict[int, list[StepFiles]]:
    """A dump's files by rank, in the order of the steps. A monitor's files count only where there are no others."""
    found = list(_walk(path))
    if not found:
        raise ProbeError(f"{path} holds no dump.json, debug.json or monitor's CSV. Give a folder that msprobe wrote.")
    found = [files for files in found if not files.is_monitor] or found
    process_ids = _process_ids(found)
    by_rank: dict[int, dict[int, StepFiles]] = defaultdict(dict)
    for files in sorted(found):
        rank = _rank_of(files.folder, process_ids)
        if rank >= MAX_WORLD_SIZE:
            raise ProbeError(f"{files.folder} is past the limit of {MAX_WORLD_SIZE:,} ranks.")
        if other := by_rank[rank].get(files.step):
            raise _several_dumps(path, other.folder, files.folder)
        by_rank[rank][files.step] = files
    roots = {_dump_root(files.folder) for files in found}
    if len(roots) > 1 and process_ids:
        raise _several_dumps(path, min(roots), max(roots))
    return {rank: list(by_rank[rank].values()) for rank in sorted(by_rank)}


def kind_of(monitor_file: Path) -> str:
    """What a monitor's file holds by its name, such as `grad_reduced`."""
    match = _MONITOR_FILE.fullmatch(monitor_file.name)
    if match is None:
        return ""
    return match[1]


def _several_dumps(path: Path, one: Path, other: Path) -> ProbeError:
    return ProbeError(f"{path} holds several dumps, such as {one} and {other}. Give one of them.")


def _process_ids(found: list[StepFiles]) -> list[int]:
    ids = set()
    for files in found:
        if match := _PROCESS.fullmatch(files.folder.name):
            ids.add(int(match[1]))
    return sorted(ids)


def _rank_of(folder: Path, process_ids: list[int]) -> int:
    """Processes that have no rank are numbered in the order of their ids."""
    if match := _RANK.search(folder.name):
        return int(match[1])
    if match := _PROCESS.fullmatch(folder.name):
        return process_ids.index(int(match[1]))
    return 0


def _step_of(folder: Path) -> int:
    if match := _STEP.match(folder.parent.name) or _STEP.match(folder.name):
        return int(match[1])
    return 0


def _dump_root(folder: Path) -> Path:
    if _STEP.match(folder.parent.name):
        return folder.parent.parent
    return folder.parent


def _walk(path: Path) -> Iterator[StepFiles]:
    top = Path(os.path.abspath(path))
    if path.is_file() and path.suffix in (".json", ".csv"):
        top = top.parent
    for count, (current, subfolders, file_names) in enumerate(os.walk(top)):
        if count > MAX_FOLDERS:
            raise ProbeError(f"{path} has over {MAX_FOLDERS:,} folders. Give the dump's own.")
        folder = Path(current)
        if len(folder.parts) - len(top.parts) >= MAX_DEPTH:
            subfolders.clear()
        subfolders[:] = [name for name in subfolders if name not in _SKIPPED_FOLDERS and not name.startswith(".")]
        yield from _files_in(folder, file_names)


def _files_in(folder: Path, names: list[str]) -> Iterator[StepFiles]:
    entry_files = [folder / name for name in ENTRY_FILES if name in names and (folder / name).is_file()]
    if entry_files:
        yield StepFiles(_step_of(folder), folder, tuple(entry_files))
    monitor_files: dict[int, list[Path]] = defaultdict(list)
    for name in sorted(names):
        if match := _MONITOR_FILE.fullmatch(name):
            monitor_files[int(match[2])].append(folder / name)
    for first_step, paths in monitor_files.items():
        yield StepFiles(first_step, folder, tuple(paths))
