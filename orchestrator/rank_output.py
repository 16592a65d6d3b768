"""Where a launched rank writes, how that gets to the run, and how it is finalized once the process is gone."""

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

# All ranks together call the file receiver about this often.
UPLOADS_PER_S = 200
MIN_INTERVAL_S = 0.5


def launcher_folder(job: Job) -> Path:
    """On the launching host: the run itself, or a folder for the ranks' logs if the run is in a remote store."""
    if isinstance(job.store, Folder):
        return job.store.path
    return job.store.spool(job.identity)


class LaunchedRankOutput(rank_output.RankOutput):
    """A rank writes straight into the launcher's folder if it can see it, and otherwise into a spool on its host."""

    def __init__(self, job: Job, launcher_folder: Path, rank: int, file_receiver: Any) -> None:
        self._job = job
        root = launcher_folder
        receiver_client = None
        if not sees_launcher_folder(launcher_folder, job):
            root = job.store.spool(job.identity)
            receiver_client = FileReceiverClient(file_receiver)
        self.files = RankFiles(root, 0, DEFAULT_WORLD, rank)

        # Logs always go to the launching host, which shows them.
        self._uploader: Uploader | None = None
        self._interval_s = MIN_INTERVAL_S
        if not isinstance(job.store, Folder):
            self._uploader = Uploader(self.files, job.store, receiver_client)
            self._interval_s = rank_output.UPLOAD_EVERY_S
        elif receiver_client is not None:
            self._uploader = Uploader(self.files, receiver_client, receiver_client)
        if receiver_client is None or not isinstance(job.store, Folder):
            self.store = job.store
        self._interval_s = max(self._interval_s, job.num_ranks / UPLOADS_PER_S)
        self._upload_thread: UploadThread | None = None

    def open(self, rank_info: RankInfo, rank: RankManifest) -> RankFiles:
        """Write the rank's manifest, and start uploading if its files are in a spool."""
        root = str(self.files.root)
        rank.spool = root if self._uploader else None
        rank.launcher = self._job.launcher
        manifest.write_rank(self.files, rank)
        if self._uploader is not None:
            self._upload_thread = UploadThread(self._uploader, self._interval_s, str(self._job.store), root)
            self._upload_thread.start()
        return self.files

    def close(self) -> None:
        if self._upload_thread is not None:
            self._upload_thread.finish()

    def finalize(self, ending: Ending) -> None:
        """Do what the rank's process has left undone: compact its journal, note its ending, and upload the rest."""
        recovery.finish_dead_rank(self.files, ending, _blank_manifest(self._job))
        if self._uploader is not None:
            self._uploader.upload()
            self._uploader.clear()


def sees_launcher_folder(launcher_folder: Path, job: Job) -> bool:
    """Whether this path, on this host, is the folder that the launcher has made for the job."""
    try:
        run_manifest = manifest.read_json(Folder(launcher_folder), layout.MANIFEST)
    except DamagedFileError:
        return False
    return run_manifest.get("id") == job.identity


def finalize_host(job: Job, launcher_folder: Path, file_receiver: Any, endings: dict[int, Ending]) -> dict[int, str]:
    """Runs on the host of these ranks. Returns what went wrong, by rank."""
    problems = {}
    for rank, ending in endings.items():
        output = LaunchedRankOutput(job, launcher_folder, rank, file_receiver)
        try:
            output.finalize(ending)
        except (OSError, ProbeError) as error:
            problems[rank] = f"stay in {output.files.root} on its host: {error}"
    if not problems and not sees_launcher_folder(launcher_folder, job):
        shutil.rmtree(job.store.spool(job.identity), ignore_errors=True)
    return problems


def mark_lost(job: Job, rank: int, ending: Ending) -> None:
    """Note in a rank's manifest that its host is out of reach, so that the run has all that it will get."""
    keys = RankFiles(Path(), 0, DEFAULT_WORLD, rank)
    rank_manifest = _blank_manifest(job)
    if job.store.exists(keys.manifest):
        rank_manifest = manifest.read_rank(job.store, keys)
    if rank_manifest.ending.state != "running":
        return
    rank_manifest.ending = ending.model_copy(update={"time_ns": time.time_ns()})
    if rank_manifest.spool:
        rank_manifest.unwritten = liveness.left_behind(rank_manifest)
    else:
        rank_manifest.unwritten = "its host's last writes may not have arrived"
    job.store.write(keys.manifest, rank_manifest.encode())


def upload_logs(job: Job, launcher_folder: Path) -> None:
    """Copy the ranks' logs from the launching host to the remote store."""
    for path in launcher_folder.glob("logs/**/*.txt"):
        job.store.upload(path.relative_to(launcher_folder), path)


def _blank_manifest(job: Job) -> RankManifest:
    return RankManifest(world_size=job.num_ranks, config=job.capture.model_dump(mode="json"))
