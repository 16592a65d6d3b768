"""The actor that takes in the ranks' tables while they train."""

import pickle
from dataclasses import dataclass

from probe.analysis.alignment.wait_graph import WaitGraph
from probe.analysis.diagnosis import Diagnosis, collect_garbage_rarely
from probe.analysis.finding import Finding, has_error
from probe.checks.collectives import hangs
from probe.storage.manifest import RankManifest, State
from probe.worker_hooks.output.flusher import CoordinatorReply


@dataclass
class Status:
    findings: list[Finding]
    is_deadlocked: bool
    has_timed_out: bool
    waiting_ranks: list[int]
    # The ranks whose last rows have come.
    finished_ranks: list[int]
    lowest_step: int
    num_records: int


class Coordinator:
    def __init__(self) -> None:
        collect_garbage_rarely()
        self._diagnosis = Diagnosis()
        self._orders = CoordinatorReply(judged_step=0)

    def take(self, rank: int, pickled_parcel: bytes, manifest: RankManifest | None) -> CoordinatorReply:
        """A rank sends its manifest with its first batch, and again with its last."""
        if manifest is not None:
            self._diagnosis.describe(rank, manifest)
        self._diagnosis.add(rank, pickle.loads(pickled_parcel))
        if manifest is not None and manifest.ending.state != "running":
            self._diagnosis.exhaust(rank)
        return self._orders

    def stop_ranks(self, state: State) -> None:
        self._orders = self._orders._replace(stop_as=state)

    def status(self) -> Status:
        diagnosis, ranks = self._diagnosis, self._diagnosis.ranks
        graph = WaitGraph(ranks)
        findings, long_wait = diagnosis.findings(graph), hangs.long_wait(graph)
        self._orders = self._orders._replace(
            has_error=has_error(findings),
            steps_of_findings=tuple(step for each in findings for step in _steps_of(each)),
            judged_step=diagnosis.judged_step,
        )
        return Status(
            findings,
            bool(graph.stuck),
            long_wait is not None and long_wait.finding.severity == "error",
            list(graph.waits),
            [number for number, rank in ranks.items() if rank.is_exhausted],
            min((rank.last_step for rank in ranks.values()), default=0),
            diagnosis.num_records,
        )


def _steps_of(finding: Finding) -> set[int]:
    steps = {finding.step, finding.evidence.get("damage_step")} if finding.kind != "missing_records" else set()
    return {step for step in steps if step is not None}
