"""Follows the files of one world of a running job, for the watcher and for `probe check --follow`."""

import time
from collections.abc import Callable, Sequence

from probe.analysis import saved_state
from probe.analysis.check import Check
from probe.analysis.diagnosis import Verdict
from probe.analysis.feeder import Feeder
from probe.analysis.finding import Finding, by_severity
from probe.analysis.rule_options import NO_OPTIONS, RuleOptions
from probe.checks import registry, user_checks
from probe.checks.weight_sync.judge import WeightSync
from probe.live.curves import Curves
from probe.live.status import Status, status_of
from probe.live.watchdog import DEADLOCK_HOLDS_FOR_S, GRACE_S
from probe.storage.reader.stored_run import StoredRun

# Then the others are judged without a rank that has not turned up. It may write to a folder of its own host.
AWAIT_RANKS_S = 60.0
# A state is saved each time that this much work has gone into it.
SAVE_AFTER_S = 60.0
# A rank reports its wait each time that it has doubled, so this is two reports later.
USUAL_WAIT_FACTOR = 3


class WorldFollower:
    """Each look reads only what is new."""

    def __init__(
        self, world: str, *, checks: Sequence[Check] = (), rules: RuleOptions = NO_OPTIONS, with_curves: bool = False
    ) -> None:
        self._world = world
        self._checks = checks
        self._rules = rules
        self._curves = Curves() if with_curves else None
        self._feeder: Feeder | None = None
        self._weight_sync = WeightSync(rules)
        self._sync_findings: list[Finding] = []
        self._num_ranks = 0
        self._unsaved_work_s = 0.0
        # By the monotonic clock. The last two are None while there is no such thing.
        self._last_rank_at_s = time.monotonic()
        self._failed_at_s: float | None = None
        self._hung_at_s: float | None = None

    def look(self, run: StoredRun, on_progress: Callable[[], None] = lambda: None) -> Status:
        """`run` has just been opened. `on_progress` is called often during a long look, and may ask for `status`."""
        started_s = time.monotonic()
        ranks = run.worlds[self._world]
        if len(ranks) != self._num_ranks:
            self._num_ranks = len(ranks)
            self._last_rank_at_s = started_s
        patience_s = AWAIT_RANKS_S if any(rank.is_running for rank in ranks) else GRACE_S
        feeder = self._feeder_for(run)
        feeder.look(ranks, expects_more_ranks=started_s - self._last_rank_at_s < patience_s, on_progress=on_progress)
        if any(rank.has_updated for rank in feeder.diagnosis.world.ranks.values()):
            self._sync_findings = self._weight_sync.so_far(run, self._world)
        self._unsaved_work_s += time.monotonic() - started_s
        if self._unsaved_work_s >= (saved_state.MIN_WORK_S if feeder.diagnosis.world.is_complete else SAVE_AFTER_S):
            self._save(run, feeder)
        return self.status()

    def status(self) -> Status:
        assert self._feeder is not None
        status = status_of(self._feeder.diagnosis, self._curves)
        status.verdict = status.verdict._replace(findings=by_severity(status.findings + self._sync_findings))
        now_s = time.monotonic()
        is_hung = any(finding.kind == "hang" for finding in status.findings)
        self._hung_at_s = (self._hung_at_s or now_s) if is_hung else None
        self._failed_at_s = (self._failed_at_s or now_s) if status.failed_ranks else None
        return status

    def certain(self, status: Status) -> list[Finding]:
        """Ranks are read one after the other. So a wait may be over already, and a victim may look like the culprit."""
        if status.is_final:
            return status.findings
        held_back = set()
        if self._hung_at_s is None or time.monotonic() - self._hung_at_s < DEADLOCK_HOLDS_FOR_S:
            held_back.add("hang")
        if status.failed_ranks and not self.has_failure_settled(status):
            held_back |= {"crash", "hang"}
        findings = [finding for finding in status.findings if finding.kind not in held_back]
        if self._is_wait_usual():
            return [finding for finding in findings if (finding.kind, finding.severity) != ("hang", "warning")]
        return findings

    def _is_wait_usual(self) -> bool:
        """Whether the job has come through a wait like this one. Nobody wants an alert at each evaluation."""
        assert self._feeder is not None
        ranks = self._feeder.diagnosis.world.ranks.values()
        waited_s = max((rank.stall.quiet_s for rank in ranks if rank.stall and rank.stall.blocked_in), default=0)
        return waited_s < USUAL_WAIT_FACTOR * max((rank.longest_wait_s for rank in ranks), default=0)

    def has_failure_settled(self, status: Status) -> bool:
        """Whether a rank has failed, and the others have shown what they do about it."""
        if self._failed_at_s is None:
            return False
        has_all = len({*status.finished_ranks, *status.waiting_ranks}) >= status.num_ranks
        return has_all or time.monotonic() - self._failed_at_s >= GRACE_S

    def final_verdict(self, run: StoredRun) -> Verdict:
        """As `probe.open` would judge the run now. No look may follow."""
        return registry.final_verdict(run, self._world, self._feeder_for(run), self._checks, self._rules, saves=False)

    def _feeder_for(self, run: StoredRun) -> Feeder:
        if self._feeder is None or not self._feeder.can_go_on_with(run.worlds[self._world]):
            # A saved state has no curves.
            resumes = self._curves is None
            self._feeder = registry.feeder_of(run, self._world, user_checks.copies(self._checks), resumes=resumes)
            self._feeder.diagnosis.rules = self._rules
            if self._curves:
                self._feeder.diagnosis.add_built_in([self._curves])
        self._feeder.diagnosis.world.stored_in = (run, self._world)
        return self._feeder

    def _save(self, run: StoredRun, feeder: Feeder) -> None:
        self._unsaved_work_s = 0.0
        if not self._checks and self._curves is None:
            saved_state.save(run, self._world, feeder)
