"""Where a rank keeps its files."""

import os
import shutil
import signal
import uuid
from abc import ABC, abstractmethod
from typing import NamedTuple

from probe.storage import attempts, layout, manifest, unranked
from probe.storage.layout import RankFiles
from probe.storage.manifest import RankManifest
from probe.storage.remote.stores import Folder, Store
from probe.storage.remote.uploader import Uploader
from probe.worker_hooks.framework import RankInfo
from probe.worker_hooks.output.signal_logs import FatalErrorLog, TerminationLog, are_fatal_signals_free
from probe.worker_hooks.output.upload_thread import UploadThread

# Each upload is at least one request to the store.
UPLOAD_EVERY_S = 3.0
# torchrun's restart count is not among these: the nodes of one job may count differently.
_GROUP_VARIABLES = (
    "TORCHELASTIC_RUN_ID",
    "SLURM_JOB_ID",
    "SLURM_STEP_ID",
    "MASTER_ADDR",
    "MASTER_PORT",
    "MS_SCHED_HOST",
    "MS_SCHED_PORT",
)


class RankOutput(ABC):
    """Gives a rank its folder in a run, and gets that folder's files to the run's store."""

    # None if this host can reach the run only through another.
    store: Store | None = None

    def open_unranked(self, rank: RankManifest) -> RankFiles | None:
        """Where rows are kept until the rank is known. With None they wait in memory."""
        return None

    @abstractmethod
    def open(self, rank_info: RankInfo, rank: RankManifest) -> RankFiles:
        """Called once the rank is known."""

    @abstractmethod
    def close(self) -> None:
        """Called after the rank's last write."""


class RayContext(NamedTuple):
    """A framework that started this process as one of its workers."""

    job: str
    # Whether the job may have several groups of workers at once.
    has_many_groups: bool


class AttachedRankOutput(RankOutput):
    """The output of a rank that probe has not launched, which must find its attempt and world in the run itself."""

    def __init__(self, store: Store, world: str | None, ray_context: RayContext | None, *, is_automatic: bool) -> None:
        self.store = self._store = store
        self._world = world
        self._is_automatic = is_automatic
        self._ray_context = ray_context
        self._upload_thread: UploadThread | None = None
        self._files: RankFiles | None = None
        self._signal_logs: list[TerminationLog | FatalErrorLog] = []

    def open_unranked(self, rank: RankManifest) -> RankFiles | None:
        if isinstance(self._store, Folder):
            return unranked.create(self._store, rank)
        return None

    def open(self, rank_info: RankInfo, rank: RankManifest) -> RankFiles:
        store = self._store
        if isinstance(store, Folder):
            root = store.path
            rank.spool = None
        else:
            root = store.spool(uuid.uuid4().hex)
            rank.spool = str(root)
        attempt, world = attempts.join(store, self._origin(rank_info), rank_info.rank, rank)
        files = self._files = RankFiles(root, attempt, world, rank_info.rank)
        manifest.write_rank(files, rank)
        if rank.spool:
            self._upload_thread = UploadThread(Uploader(files, store), UPLOAD_EVERY_S, str(store), rank.spool)
            self._upload_thread.start()
        if rank_info.world_size > 1 and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            self._signal_logs.append(TerminationLog(files.log(layout.TERMINATED)))
        if are_fatal_signals_free():
            self._signal_logs.append(FatalErrorLog(files.log(layout.FATAL_ERROR)))
        return files

    def close(self) -> None:
        for log in self._signal_logs:
            log.remove()
        if self._upload_thread is not None and self._files is not None and self._upload_thread.finish():
            shutil.rmtree(self._files.root, ignore_errors=True)

    def _origin(self, rank_info: RankInfo) -> attempts.Origin:
        ray_context = self._ray_context
        job = ray_context.job if ray_context else _slurm_job()
        may_be_renamed = self._world is None and ray_context is not None and ray_context.has_many_groups
        if self._is_automatic:
            # A helper that trains on its own is no restart of the job, and must not hide it.
            job = job or "PROBE_OUTPUT"
            may_be_renamed |= rank_info.world_size == 1
        return attempts.Origin(_group_key(rank_info), job, self._world or layout.DEFAULT_WORLD, may_be_renamed)


def _group_key(rank_info: RankInfo) -> str:
    """A text that is the same on all ranks of one default process group, and on no others."""
    if rank_info.world_size == 1:
        return f"1 {uuid.uuid4().hex}"
    # Ranks that share a token need no more. Under Ray, a worker's variables may be left from other work.
    if rank_info.group_token:
        return f"{rank_info.world_size} {rank_info.group_token}"
    variables = " ".join(os.environ.get(name, "-") for name in _GROUP_VARIABLES)
    return f"{rank_info.world_size} {variables}"


def _slurm_job() -> str | None:
    if "SLURM_JOB_ID" not in os.environ:
        return None
    return f"{os.environ['SLURM_JOB_ID']} {os.environ.get('SLURM_RESTART_COUNT')}"
