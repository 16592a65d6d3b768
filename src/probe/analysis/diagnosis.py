"""Takes the ranks' rows as they come, in any order between ranks, and knows the findings at any time."""

import gc
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from probe.analysis import rule_options
from probe.analysis.alignment.matching import Matcher
from probe.analysis.alignment.step_alignment import StepAligner
from probe.analysis.check import Check
from probe.analysis.check_runner import CheckRunner
from probe.analysis.finding import Finding, revised
from probe.analysis.ingest.rank_updates import RankUpdate
from probe.analysis.ranking import rank_findings
from probe.analysis.rule_options import NO_OPTIONS, RuleOptions
from probe.analysis.state.global_step import GlobalStep
from probe.analysis.state.reduced_step import ReducedStep
from probe.analysis.world import World
from probe.storage.manifest import RankManifest
from probe.utils import formatting

# By the name of a user's check, what it has found.
CheckResults = dict[str, list[Finding]]


class Verdict(NamedTuple):
    """What is known of one world."""

    # The root cause first.
    findings: list[Finding]
    # These can't be made again from the tables alone, so they are stored.
    user_results: CheckResults
    # Whether its files gave nothing to judge.
    is_unread: bool = False


def collect_garbage_rarely() -> None:
    """For a process that does nothing else. Python's default would spend half its time walking the ranks' state."""
    gc.set_threshold(100_000, 5, 10)


def describe_bad_rows(error: Exception) -> str:
    return f"some of its rows make no sense ({formatting.error_summary(error)})"


class Diagnosis:
    """Lines up the steps of one world's ranks, and hands each to every check."""

    def __init__(
        self, built_in: Sequence[Check], from_user: Sequence[Check] = (), min_ranks_for_cohorts: int | None = None
    ) -> None:
        self.world = World(min_ranks_for_cohorts)
        self.rules = NO_OPTIONS
        # Every rank's steps before this one have been judged.
        self.judged_step = 0
        self._aligner = StepAligner(self.world.ranks)
        self._runners = [CheckRunner(check, self.world, is_built_in=True) for check in built_in]
        self._runners += [CheckRunner(check, self.world, is_built_in=False) for check in from_user]

    def describe(self, number: int, manifest: RankManifest) -> None:
        """Introduce a rank, or tell how it has ended."""
        self._aligner.queue_changed(self.world.describe(number, manifest))

    def add_built_in(self, checks: Sequence[Check]) -> None:
        """They see only the steps from now on."""
        self._runners += [CheckRunner(check, self.world, is_built_in=True) for check in checks]

    def expect_no_more_ranks(self) -> None:
        self.world.expect_no_more_ranks()
        self._advance()

    def add(self, number: int, update: RankUpdate) -> None:
        rank = self.world.ranks[number]
        self.world.num_records += update.num_records
        is_trusted = not rank.has_lost_collectives
        try:
            new_calls = rank.add(update)
            for row in update.rows.get("timings", ()):
                self.world.timings.add(number, row)
        except Exception as error:
            self.note_bad_rows(number, error)
        else:
            self.world.match(new_calls, is_trusted=is_trusted)
            rank.trim_long_steps()
        self._aligner.queue_changed(rank)
        self._advance()

    def can_judge_reduced(self, step: ReducedStep) -> bool:
        """Whether all ranks' earlier steps have been judged, and no check needs more of this one."""
        world = self.world
        if not (world.has_all_ranks and self._aligner.awaits_all and world.are_collectives_in_step):
            return False
        return not any(runner.needs_all_ranks(step) for runner in self._runners)

    def judge_reduced(self, step: ReducedStep, updates: Mapping[int, list[RankUpdate]]) -> None:
        """`updates` are those of the representatives, and of the ranks with something to tell."""
        # The other ranks' calls will never come.
        matcher = Matcher()
        by_rank = {}
        for number, rank in self.world.ranks.items():
            if number not in updates:
                rank.skip(step.number)
                continue
            for update in updates[number]:
                list(matcher.add(rank.add(update)))
            rank.start_judging()
            by_rank[number] = rank.judged[-1]
        self._judge(GlobalStep(dict(sorted(by_rank.items())), step))

    def note_bad_rows(self, number: int, error: Exception) -> None:
        """The files may be anyone's, and hold values that no recorder writes."""
        self.world.ranks[number].damage.append(describe_bad_rows(error))

    def exhaust(self, number: int) -> None:
        """No more rows will come from this rank."""
        rank = self.world.ranks[number]
        rank.exhaust()
        self._aligner.queue_changed(rank)
        self._advance()

    def verdict(self) -> Verdict:
        world = self.world
        world.start_verdict()
        is_complete = world.is_complete
        user_results: CheckResults = {}
        for runner in self._runners:
            findings = runner.findings(is_complete=is_complete)
            if runner.is_built_in:
                world.findings += findings
            else:
                user_results.setdefault(runner.name, []).extend(findings)
        recorded_with = RuleOptions.of_job(rank.config for rank in world.ranks.values())
        built_in = rule_options.apply(world.findings, self.rules, recorded_with)
        ranked = rank_findings(list(itertools.chain(built_in, *user_results.values())))
        return Verdict([_with_both_steps(finding, world.step_offset) for finding in ranked], user_results)

    def _advance(self) -> None:
        """Judge the steps that all ranks have sent."""
        while step := self._aligner.next(has_all_ranks=self.world.has_all_ranks):
            self._judge(step)

    def _judge(self, step: GlobalStep) -> None:
        # What follows the last update is a step of its own, and as a rule holds nothing.
        if not all(own.is_last and own.is_empty for own in step.by_rank.values()):
            self._split_cohorts(step)
            for runner in self._runners:
                runner.update(step)
        self.judged_step = step.number + 1
        self.world.timings.note_judged(step.number)
        for number in step.by_rank:
            self.world.ranks[number].finish_judging()

    def _split_cohorts(self, step: GlobalStep) -> None:
        if step.reduced is None and (sources := self.world.cohorts.split(step.by_rank, self.world.ranks)):
            for runner in self._runners:
                runner.copy_ranks(sources)


def _with_both_steps(finding: Finding, offset: int) -> Finding:
    """A resumed job's own log counts from the start of the training."""
    if not offset or finding.step is None or "optimizer_step" in finding.evidence:
        return finding
    step = finding.step + offset
    line = f"by the count of the optimizer, which had made updates before this recording, that is step {step}"
    return revised(finding, details=[*finding.details, line], evidence=finding.evidence | {"optimizer_step": step})
