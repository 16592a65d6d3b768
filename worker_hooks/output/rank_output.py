"""Where a rank keeps its files."""

import faulthandler
import os
import shutil
import signal
import uuid
from abc import ABC, abstractmethod
from pathlib import Path
from typing import BinaryIO, NamedTuple

from probe.storage import attempts, layout, manifest
from probe.storage.layout import RankFiles
from probe.storage.manifest import RankManifest
from probe.storage.remote.stores import Folder, Store
from probe.storage.remote.uploader import Uploader
from probe.worker_hooks.framework import RankInfo
from probe.worker_hooks.output.upload_thread import UploadThread

# Each shipment is at least one request to the store.
SHIP_EVERY_S = 3.0
# torchrun's restart count is not among these: the nodes of one job may count differently.
_GROUP_VARIABLES = (
    *("TORCHELASTIC_RUN_ID", "SLURM_JOB_ID", "SLURM_STEP_ID"),
    *("MASTER_ADDR", "MASTER_PORT", "MS_SCHED_HOST", "MS_SCHED_PORT"),
)


class RankOutput(ABC):
    @abstractmethod
    def open(self, place: RankInfo, rank: RankManifest) -> RankFiles:
        """Once the rank is known."""

    @abstractmethod
    def close(self) -> None:
        """After the rank's last write."""


class RayContext(NamedTuple):
    """A framework that started this process as one of its workers."""

    job: str
    # Whether the job may have several groups of workers at once.
    has_many_groups: bool


class AttachedRankOutput(RankOutput):
    """Of a rank that finds its own place in a run."""

    def __init__(self, store: Store, world: str | None, employer: RayContext | None) -> None:
        self._store, self._world, self._employer = store, world, employer
        self._shipper: UploadThread | None = None
        self._files: RankFiles | None = None
        self._termination: TerminationMark | None = None

    def open(self, place: RankInfo, rank: RankManifest) -> RankFiles:
        store = self._store
        root = store.path if isinstance(store, Folder) else store.spool(uuid.uuid4().hex)
        rank.spool = None if isinstance(store, Folder) else str(root)
        files = self._files = RankFiles(root, *attempts.join(store, self._origin(place), place.rank, rank), place.rank)
        manifest.write_rank(files, rank)
        if rank.spool:
            self._shipper = UploadThread(Uploader(files, store), SHIP_EVERY_S, str(store), rank.spool)
            self._shipper.start()
        if place.world_size > 1 and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            self._termination = TerminationMark(files.log(layout.TERMINATED))
        return files

    def close(self) -> None:
        if self._termination is not None:
            self._termination.remove()
        if self._shipper is not None and self._files is not None and self._shipper.finish():
            shutil.rmtree(self._files.root, ignore_errors=True)

    def _origin(self, place: RankInfo) -> attempts.Origin:
        variables = [os.environ.get(name, "-") for name in _GROUP_VARIABLES]
        token = uuid.uuid4().hex if place.world_size == 1 else place.group_token
        # Ranks that share a token need no more. Under Ray, a worker's variables may be left from other work.
        group = " ".join([str(place.world_size), *([token] if token else variables)])
        slurm = "SLURM_JOB_ID" in os.environ and f"{os.environ['SLURM_JOB_ID']} {os.environ.get('SLURM_RESTART_COUNT')}"
        employer = self._employer
        may_be_renamed = self._world is None and employer is not None and employer.has_many_groups
        job = employer.job if employer else slurm or None
        return attempts.Origin(group, job, self._world or layout.DEFAULT_WORLD, may_be_renamed)


class TerminationMark:
    """When one rank fails, torchrun ends the others with SIGTERM. A stack in this file tells them from the culprit.

    The handler is C, and passes the signal on, so the process dies as promptly as it would have.
    """

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._path = path
        self._file: BinaryIO | None = path.open("wb")
        faulthandler.register(signal.SIGTERM, self._file, all_threads=False, chain=True)
        os.register_at_fork(after_in_child=self._unregister)

    def remove(self) -> None:
        self._unregister()
        self._path.unlink(missing_ok=True)

    def _unregister(self) -> None:
        # Unregistering would undo a handler that the job has set since.
        if self._file is not None and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            faulthandler.unregister(signal.SIGTERM)
            self._file.close()
        self._file = None
