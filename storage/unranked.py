"""Keeps the rows of a process that does not know its rank yet, in case it is killed before it does.

It may be a lone process, or be about to join a process group, so it can't take a place in an attempt. Until it can, it
is rank 0 of a run of its own, in a hidden folder of the real one.
"""

import contextlib
import shutil
import time
import uuid
from pathlib import Path

from probe.storage import attempts, layout, manifest
from probe.storage.layout import RankFiles
from probe.storage.manifest import RankManifest
from probe.storage.remote import stores
from probe.storage.remote.stores import Folder, Store
from probe.utils.errors import DamagedFileError

_KEYS = RankFiles(Path(), 0, layout.DEFAULT_WORLD, 0)


def create(store: Folder, rank: RankManifest) -> RankFiles:
    """Make such a run, with `rank` as its only manifest."""
    root = store.path / f"{layout.UNRANKED_PREFIX}{uuid.uuid4().hex}"
    files = RankFiles(root, _KEYS.attempt, _KEYS.world, _KEYS.rank)
    manifest.create_run(Folder(root))
    manifest.write_rank(files, rank)
    return files


def remove(files: RankFiles) -> None:
    shutil.rmtree(files.root, ignore_errors=True)


def latest_start(store: Store) -> Store:
    """The run of a process that was killed without a rank, if nothing has been recorded since. Else `store` itself."""
    latest = store
    with contextlib.suppress(OSError):
        killed = _killed_runs(store)
        if killed:
            latest_ns, run = max(killed, key=lambda pair: pair[0])
            if latest_ns > attempts.last_sign_ns(store):
                latest = run
    return latest


def _killed_runs(store: Store) -> list[tuple[int, Store]]:
    """Each with the time at which its process was last known to be alive."""
    killed = []
    for name in store.names(Path()):
        if name.startswith(layout.UNRANKED_PREFIX):
            with contextlib.suppress(OSError, DamagedFileError):
                run = stores.below(store, Path(name))
                rank = manifest.read_rank(run, _KEYS)
                if attempts.was_gone_at(rank, time.time_ns()):
                    killed.append((rank.last_sign_ns, run))
    return killed
