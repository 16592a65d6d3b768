"""The actor that takes in the ranks' tables while they train, and runs the checks on them."""

import pickle
import sys
from dataclasses import dataclass

from probe.analysis.check import Check
from probe.analysis.diagnosis import Verdict, collect_garbage_rarely
from probe.analysis.finding import Finding, is_fault
from probe.analysis.ranking import damage_step
from probe.checks import registry
from probe.storage.manifest import RankManifest, State
from probe.worker_hooks.output.flusher import CoordinatorReply


@dataclass
class Status:
    """What the coordinator knows at one moment."""

    verdict: Verdict
    # Whether every check has seen every row, so that the run's files would give the same verdict.
    is_final: bool
    is_deadlocked: bool
    has_timed_out: bool
    waiting_ranks: list[int]
    # The ranks whose last rows have come.
    finished_ranks: list[int]
    lowest_step: int
    num_records: int

    @property
    def findings(self) -> list[Finding]:
        return self.verdict.findings


class Coordinator:
    """One for each launch. Ranks call `take`, and the launcher polls `status`."""

    def __init__(self, pickled_checks: bytes | None = None, import_path: tuple[str, ...] = ()) -> None:
        collect_garbage_rarely()
        user_checks = _load_checks(pickled_checks, import_path)
        self._has_all_checks = user_checks is not None
        self._diagnosis = registry.new_diagnosis(user_checks or ())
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
        verdict = self._diagnosis.verdict()
        world = self._diagnosis.world
        self._reply = self._reply._replace(
            has_error=any(map(is_fault, verdict.findings)),
            steps_of_findings=_steps_of(verdict.findings),
            judged_step=self._diagnosis.judged_step,
        )
        return Status(
            verdict=verdict,
            is_final=self._has_all_checks and world.is_complete,
            is_deadlocked=bool(world.wait_graph.stuck),
            has_timed_out=any(finding.kind == "hang" for finding in filter(is_fault, world.findings)),
            waiting_ranks=list(world.wait_graph.waits),
            finished_ranks=[number for number, rank in world.ranks.items() if rank.is_exhausted],
            lowest_step=min((rank.last_step for rank in world.ranks.values()), default=0),
            num_records=world.num_records,
        )


def _load_checks(pickled: bytes | None, import_path: tuple[str, ...]) -> list[Check] | None:
    """None if they can't be loaded here. Hangs must still be found, and the launcher runs these checks at the end."""
    if pickled is None:
        return []
    sys.path[:0] = [path for path in import_path if path not in sys.path]
    try:
        return pickle.loads(pickled)
    except Exception:
        return None


def _steps_of(findings: list[Finding]) -> tuple[int, ...]:
    """Those that `keep_steps` must keep."""
    steps: set[int | None] = set()
    for finding in findings:
        if finding.kind != "missing_records":
            steps.update((finding.step, damage_step(finding)))
    return tuple(step for step in steps if step is not None)
