"""The verdict on a run's weight logs, whole or so far."""

import pyarrow as pa

from probe.analysis import check_runner, offline, rule_options
from probe.analysis.finding import Finding, by_severity
from probe.analysis.rule_options import RuleOptions
from probe.checks.weight_sync import coverage, findings, log_prob_findings, nonfinite, timeline
from probe.checks.weight_sync.state import WeightState
from probe.storage.reader.stored_run import StoredRun


class WeightSync:
    """Each look reads only what is new. If it fails, that is a finding, and the worlds' own verdicts stand."""

    def __init__(self, rules: RuleOptions = rule_options.NO_OPTIONS) -> None:
        self._rules = rules
        self._state = WeightState()
        self._failure: Finding | None = None

    def so_far(self, run: StoredRun, world: str) -> list[Finding]:
        """The warnings and errors about the syncs of the models that this world trains."""
        self._look(run, is_final=False)
        holders = self._state.holders
        trainers = [holders[trained.first_log].world for trained in self._state.trained]
        if world not in trainers:
            return []
        found = self._judged(run, [], is_final=False)
        found = [finding for finding in found if finding.severity != "info"]
        return [finding for finding in found if finding.evidence.get("trainer_world", trainers[0]) == world]

    def final(self, run: StoredRun, of_worlds: list[Finding]) -> list[Finding]:
        """With the worlds' own findings. No look may follow."""
        self._look(run, is_final=True)
        return self._judged(run, of_worlds, is_final=True)

    def timeline(self, run: StoredRun) -> pa.Table:
        self._state.look(run, is_final=True)
        return timeline.table(self._state)

    def _look(self, run: StoredRun, *, is_final: bool) -> None:
        try:
            if self._failure is None:
                self._state.look(run, is_final=is_final)
        except Exception as error:
            self._fail(error)

    def _judged(self, run: StoredRun, of_worlds: list[Finding], *, is_final: bool) -> list[Finding]:
        state = self._state
        new: list[Finding] = []
        try:
            if state.holders and is_final:
                of_worlds, new = nonfinite.across_worlds(of_worlds, state, run)
            new = self._about_syncs() + new
        except Exception as error:
            self._fail(error)
        if is_final:
            new += offline.about_damage(state.damage)
        of_job = RuleOptions.of_job(rank.manifest.config for rank in run.ranks)
        new = rule_options.apply(new, self._rules, of_job)
        return by_severity([*of_worlds, *new, *filter(None, [self._failure])])

    def _about_syncs(self) -> list[Finding]:
        state = self._state
        copies = list(state.copies)
        faults = findings.findings(state, copies)
        linked = [(copy, copy.best) for copy in copies if copy.best is not None]
        synced = [best for _, best in linked if best.lag.num_syncs]
        rollouts = synced or [best for copy, best in linked if not findings.is_beside_trainer(copy, best, state)]
        gaps = log_prob_findings.findings(state, rollouts, {fault.step for fault in faults})
        return faults + gaps + coverage.findings(state, copies)

    def _fail(self, error: Exception) -> None:
        self._failure = self._failure or check_runner.failure("the check of weight syncs", "weight sync", error)
