"""What is known of a running job at one moment."""

from dataclasses import dataclass

from probe.analysis.diagnosis import Diagnosis, Verdict
from probe.analysis.finding import Finding, is_fault
from probe.analysis.ranking import damage_step
from probe.live.curves import Curves, Point


@dataclass
class Status:
    """Of one world."""

    verdict: Verdict
    # Whether every check has seen every row, so that the run's files would give the same verdict.
    is_final: bool
    is_deadlocked: bool
    has_timed_out: bool
    waiting_ranks: list[int]
    # The ranks whose last rows have come, and those of them that raised or died.
    finished_ranks: list[int]
    failed_ranks: list[int]
    num_ranks: int
    lowest_step: int
    judged_step: int
    num_records: int
    # Since the status before.
    points: list[Point]

    @property
    def findings(self) -> list[Finding]:
        return self.verdict.findings

    @property
    def steps_of_findings(self) -> tuple[int, ...]:
        """Those that must stay whole on disk."""
        steps: set[int | None] = set()
        for finding in self.findings:
            if finding.kind != "missing_records":
                steps.update((finding.step, damage_step(finding)))
        return tuple(sorted(step for step in steps if step is not None))


def status_of(diagnosis: Diagnosis, curves: Curves | None) -> Status:
    verdict = diagnosis.verdict()
    world = diagnosis.world
    return Status(
        verdict=verdict,
        is_final=world.is_complete,
        is_deadlocked=bool(world.wait_graph.stuck),
        has_timed_out=any(finding.kind == "hang" for finding in filter(is_fault, world.findings)),
        waiting_ranks=list(world.wait_graph.waits),
        finished_ranks=[number for number, rank in world.ranks.items() if rank.is_exhausted],
        failed_ranks=[number for number, rank in world.ranks.items() if rank.state in ("raised", "died")],
        num_ranks=world.size,
        lowest_step=min((rank.last_step for rank in world.ranks.values()), default=0),
        judged_step=diagnosis.judged_step,
        num_records=world.num_records,
        points=curves.take() if curves else [],
    )
