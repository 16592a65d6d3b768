"""Where a launched rank writes, how that gets to the run, and how it is wrapped up once the process is gone."""

import contextlib
import shutil
import time
from pathlib import Path
from typing import Any

from probe.orchestrator.file_receiver import FileReceiverClient
from probe.orchestrator.job import Job
from probe.storage import layout, manifest
from probe.storage.layout import DEFAULT_WORLD, RankFiles
from probe.storage.manifest import Ending, RankManifest
from probe.storage.parquet import recovery
from probe.storage.reader import liveness
from probe.storage.remote.stores import Folder
from probe.storage.remote.uploader import Uploader
from probe.utils.errors import DamagedFileError, ProbeError
from probe.worker_hooks.framework import RankInfo
from probe.worker_hooks.output import rank_output
from probe.worker_hooks.output.upload_thread import UploadThread

# All ranks together call the depot about this often.
DEPOT_SHIPMENTS_PER_S = 200
MIN_INTERVAL_S = 0.5


def home_folder(job: Job) -> Path:
    """On the launching host: the run itself, or its stand-in for logs if the run is in a store."""
    return job.store.path if isinstance(job.store, Folder) else job.store.spool(job.identity)


class LaunchedRankOutput(rank_output.RankOutput):
    """A rank writes straight into `home` if it can see it, and otherwise into a spool on its own host."""

    def __init__(self, job: Job, home: Path, rank: int, depot: Any) -> None:
        self._job = job
        sees_home = sees(home, job)
        self.files = RankFiles(home if sees_home else job.store.spool(job.identity), 0, DEFAULT_WORLD, rank)
        logs = None if sees_home else FileReceiverClient(depot)
        is_folder = isinstance(job.store, Folder)
        destination = logs if is_folder else job.store
        self._mirror = Uploader(self.files, destination, logs) if destination else None
        self._interval_s = max(
            MIN_INTERVAL_S if is_folder else rank_output.SHIP_EVERY_S, job.num_ranks / DEPOT_SHIPMENTS_PER_S
        )
        self._shipper: UploadThread | None = None

    def open(self, place: RankInfo, rank: RankManifest) -> RankFiles:
        rank.spool, rank.launcher = str(self.files.root) if self._mirror else None, self._job.launcher
        manifest.write_rank(self.files, rank)
        if self._mirror is not None:
            self._shipper = UploadThread(self._mirror, self._interval_s, str(self._job.store), str(self.files.root))
            self._shipper.start()
        return self.files

    def close(self) -> None:
        if self._shipper is not None:
            self._shipper.finish()

    def wrap_up(self, ending: Ending) -> None:
        recovery.close_for(self.files, ending, _blank(self._job))
        if self._mirror is not None:
            self._mirror.ship()
            self._mirror.clear()


def sees(home: Path, job: Job) -> bool:
    with contextlib.suppress(DamagedFileError):
        return manifest.read_json(Folder(home), layout.MANIFEST).get("id") == job.identity
    return False


def wrap_up_host(job: Job, home: Path, depot: Any, endings: dict[int, Ending]) -> dict[int, str]:
    """Runs on the host of these ranks. Returns what went wrong, by rank."""
    problems = {}
    for rank, ending in endings.items():
        quarters = LaunchedRankOutput(job, home, rank, depot)
        try:
            quarters.wrap_up(ending)
        except (OSError, ProbeError) as error:
            problems[rank] = f"stay in {quarters.files.root} on its host: {error}"
    if not problems and not sees(home, job):
        shutil.rmtree(job.store.spool(job.identity), ignore_errors=True)
    return problems


def give_up_on(job: Job, rank: int, ending: Ending) -> None:
    """Its host is out of reach, so the run has all that it will get."""
    store, keys = job.store, RankFiles(Path(), 0, DEFAULT_WORLD, rank)
    found = manifest.read_rank(store, keys) if store.exists(keys.manifest) else _blank(job)
    if found.ending.state == "running":
        found.ending = ending.model_copy(update={"time_ns": time.time_ns()})
        found.unwritten = liveness.left_behind(found) if found.spool else "its host's last writes may not have arrived"
        store.write(keys.manifest, found.encode())


def upload_logs(job: Job, home: Path) -> None:
    for path in home.glob("logs/**/*.txt"):
        job.store.upload(path.relative_to(home), path)


def _blank(job: Job) -> RankManifest:
    return RankManifest(world_size=job.num_ranks, config=job.capture.model_dump(mode="json"))
