"""The actor that takes in the ranks' tables while they train, and runs the checks on them."""

import pickle
import sys

from probe.analysis.diagnosis import collect_garbage_rarely
from probe.analysis.finding import is_fault
from probe.checks import registry, user_checks
from probe.live.curves import Curves
from probe.live.status import Status, status_of
from probe.storage.manifest import RankManifest, State
from probe.worker_hooks.output.flusher import CoordinatorReply


class Coordinator:
    """One for each launch. Ranks call `take`, and the launcher polls `status`."""

    def __init__(
        self, pickled_checks: bytes | None = None, import_path: tuple[str, ...] = (), with_curves: bool = False
    ) -> None:
        collect_garbage_rarely()
        if pickled_checks is not None:
            sys.path[:0] = [path for path in import_path if path not in sys.path]
        checks = user_checks.unpickled(pickled_checks)
        self._has_all_checks = checks is not None
        self._diagnosis = registry.new_diagnosis(checks or ())
        self._curves = Curves() if with_curves else None
        if self._curves:
            self._diagnosis.add_built_in([self._curves])
        self._reply = CoordinatorReply(judged_step=0)

    def take(self, rank: int, pickled_update: bytes, manifest: RankManifest | None) -> CoordinatorReply:
        """A rank sends its manifest with its first batch, and again with its last."""
        if manifest is not None:
            self._diagnosis.describe(rank, manifest)
        self._diagnosis.add(rank, pickle.loads(pickled_update))
        if manifest is not None and manifest.ending.state != "running":
            self._diagnosis.exhaust(rank)
        return self._reply

    def stop_ranks(self, state: State) -> None:
        self._reply = self._reply._replace(stop_as=state)

    def status(self) -> Status:
        status = status_of(self._diagnosis, self._curves)
        status.is_final &= self._has_all_checks
        self._reply = self._reply._replace(
            has_error=any(map(is_fault, status.findings)),
            steps_of_findings=status.steps_of_findings,
            judged_step=status.judged_step,
        )
        return status
