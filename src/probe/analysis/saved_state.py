"""Keeps a half-done diagnosis in the user's cache, so that the next check of a long run reads only what is new.

It is a pickle, so it never lies in a run, and is loaded only from a file that the user alone can write.
"""

import contextlib
import functools
import hashlib
import os
import pickle
import stat
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa

from probe.analysis.feeder import Feeder
from probe.storage import layout, manifest
from probe.storage.reader.stored_run import StoredRun
from probe.utils import paths

# A diagnosis that took less time than this is not worth a file.
MIN_WORK_S = 5.0
MAX_CACHE_BYTES = 2 << 30
MAX_FILES = 64


def load(run: StoredRun, world: str) -> Feeder | None:
    """None if there is none that fits the run as it is now."""
    with contextlib.suppress(Exception), _path(run, world).open("rb") as file:
        status = os.fstat(file.fileno())
        if status.st_uid == os.getuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
            feeder: Feeder = pickle.load(file)
            if feeder.can_go_on_with(run.worlds[world]):
                return feeder
    return None


def save(run: StoredRun, world: str, feeder: Feeder) -> None:
    """Not of a run with missing files, since those may be put back. Without room, the next check is only slower."""
    if run.damage or any(rank.damage or rank.manifest.unwritten for rank in feeder.diagnosis.world.ranks.values()):
        return
    with contextlib.suppress(Exception):
        path = _path(run, world)
        with layout.atomic_write(path) as hidden:
            hidden.touch(0o600)
            with hidden.open("wb") as file:
                pickle.dump(feeder, file, pickle.HIGHEST_PROTOCOL)
        _remove_oldest(path.parent)


def _path(run: StoredRun, world: str) -> Path:
    header = manifest.read_json(run.store, layout.MANIFEST)
    key = (str(run.store), header.get("id"), header.get("created"), run.attempt, world, _code_version())
    return paths.cache_folder() / "checks" / f"{hashlib.sha256(ascii(key).encode()).hexdigest()[:32]}.pickle"


@functools.cache
def _code_version() -> tuple[object, ...]:
    """Any change to probe may change what a diagnosis holds."""
    times = []
    for folder, _, names in os.walk(Path(__file__).parents[1], followlinks=True):
        times += [os.stat(Path(folder, name)).st_mtime_ns for name in names if name.endswith(".py")]
    return sys.version, np.__version__, pa.__version__, sum(times)


def _remove_oldest(folder: Path) -> None:
    files = sorted(((path.stat(), path) for path in folder.iterdir()), key=lambda pair: -pair[0].st_mtime)
    num_bytes = 0
    for index, (status, path) in enumerate(files):
        num_bytes += status.st_size
        if index >= MAX_FILES or num_bytes > MAX_CACHE_BYTES:
            path.unlink(missing_ok=True)
