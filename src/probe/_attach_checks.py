"""The user's checks under `attach`. If the watcher has not run them, the last rank to finish does."""

import contextlib

import cloudpickle

from probe.analysis import offline
from probe.analysis.check import name_of
from probe.analysis.diagnosis import Diagnosis
from probe.analysis.finding import is_news
from probe.checks import stored_results, user_checks
from probe.live.attached_rank import AttachedRank
from probe.storage.layout import RankFiles
from probe.storage.manifest import RankManifest
from probe.storage.reader.stored_run import StoredRun
from probe.storage.remote.stores import Store
from probe.utils import formatting
from probe.utils.logs import get_logger
from probe.worker_hooks.framework import RankInfo
from probe.worker_hooks.output.rank_output import RankOutput

logger = get_logger(__name__)

MAX_FINDINGS_LOGGED = 10
_DONE = ".done"


class CheckedOutput(RankOutput):
    """A rank's output, which also notes in the run that checks are due. No rank ever waits for another."""

    def __init__(self, output: RankOutput, store: Store, checks: object, live: AttachedRank) -> None:
        self._output = output
        self.store = self._store = store
        self._checks = user_checks.validated(checks)
        self._live = live
        # One that can't be pickled runs at the end.
        with contextlib.suppress(Exception):
            live.run_checks(cloudpickle.dumps(self._checks))
        self._files: RankFiles | None = None
        self._world_size = 0

    def open_unranked(self, rank: RankManifest) -> RankFiles | None:
        return self._output.open_unranked(rank)

    def open(self, rank_info: RankInfo, rank: RankManifest) -> RankFiles:
        files = self._output.open(rank_info, rank)
        self._files = files
        self._world_size = rank_info.world_size
        folder = stored_results.folder_of(files.attempt, files.world)
        stored_results.announce(self._store, folder, map(name_of, self._checks))
        return files

    def close(self) -> None:
        self._output.close()

    def __enter__(self) -> "CheckedOutput":
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        """The recording is closed by now. A job that was told to end is not held up, and none is raised into."""
        if self._files is None or error_type in (KeyboardInterrupt, GeneratorExit):
            return
        try:
            if self._claim_as_last(self._files) and not self._live.await_check_results():
                self._run_checks(self._files)
        except Exception as error:
            logger.warning("the checks have not run (%s)", formatting.error_summary(error))

    def _claim_as_last(self, files: RankFiles) -> bool:
        """Ranks that finish together may each see that all are done, and only one of them gets the claim."""
        folder = stored_results.folder_of(files.attempt, files.world)
        self._store.write(folder / f"rank={files.rank}{_DONE}", b"")
        num_done = sum(name.endswith(_DONE) for name in self._store.names(folder))
        return num_done >= self._world_size and self._store.create(folder / "claimed", b"")

    def _run_checks(self, files: RankFiles) -> None:
        ranks = StoredRun(self._store, files.attempt).worlds[files.world]
        verdict = offline.judge(ranks, Diagnosis([], self._checks))
        for finding in list(filter(is_news, verdict.findings))[:MAX_FINDINGS_LOGGED]:
            self._live.tell(finding)
        if verdict.user_results:
            stored_results.write(
                self._store, stored_results.folder_of(files.attempt, files.world), verdict.user_results
            )
