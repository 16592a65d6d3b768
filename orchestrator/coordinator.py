"""The actor that takes in the ranks' tables while they train."""

from dataclasses import dataclass

from probe.analysis.diagnosis import Diagnosis
from probe.analysis.finding import Finding
from probe.storage.manifest import RankManifest, State
from probe.storage.schema import Batch
from probe.worker_hooks.pump import Orders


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
        self._diagnosis = Diagnosis()
        self._orders = Orders()

    def take(self, rank: int, batch: Batch, manifest: RankManifest | None) -> Orders:
        """A rank sends its manifest with its first batch, and again with its last."""
        if manifest is not None:
            self._diagnosis.describe(rank, manifest)
        self._diagnosis.add(rank, batch)
        if manifest is not None and manifest.ending.state != "running":
            self._diagnosis.exhaust(rank)
        return self._orders

    def stop_ranks(self, state: State) -> None:
        self._orders = self._orders._replace(stop_as=state)

    def status(self) -> Status:
        diagnosis, ranks = self._diagnosis, self._diagnosis.ranks
        findings = diagnosis.findings()
        self._orders = self._orders._replace(has_error=any(each.severity == "error" for each in findings))
        return Status(
            findings,
            diagnosis.is_deadlocked,
            diagnosis.has_timed_out,
            diagnosis.waiting_ranks,
            [number for number, rank in ranks.items() if rank.is_exhausted],
            min((rank.last_step for rank in ranks.values()), default=0),
            diagnosis.num_records,
        )
