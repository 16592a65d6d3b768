"""Takes the ranks' rows as they come, in any order between ranks, and knows the findings at any time."""

import gc

from probe.analysis.alignment.matching import Matcher
from probe.analysis.alignment.step_alignment import Rounds
from probe.analysis.alignment.wait_graph import WaitGraph
from probe.analysis.finding import Finding, Suspect
from probe.analysis.ingest.rank_updates import RankUpdate
from probe.analysis.ranking import rank_findings
from probe.analysis.state.collective_call import CollectiveCall
from probe.analysis.state.rank import Rank, Shared
from probe.checks import self_check
from probe.checks.collectives import hangs
from probe.checks.collectives.mismatches import Mismatches
from probe.checks.collectives.stragglers import Stragglers
from probe.checks.coverage import gaps
from probe.checks.crashes import crashes
from probe.checks.info import notices
from probe.checks.nonfinite.headroom import Headroom
from probe.checks.nonfinite.overflow import Overflows
from probe.checks.replicas.divergence import Divergences
from probe.checks.training.trends import Trends
from probe.storage.manifest import RankManifest

MAX_DELAYS = 1000


def collect_garbage_rarely() -> None:
    """For a process that does nothing else. Python's default would spend half its time walking the ranks' state."""
    gc.set_threshold(100_000, 5, 10)


class Diagnosis:
    """Of one world: the ranks that share a default process group."""

    def __init__(self) -> None:
        self.ranks: dict[int, Rank] = {}
        self.num_records = 0
        self._world_size = 0
        self._matcher, self._mismatches = Matcher(), Mismatches()
        self._overflows, self._divergences = Overflows(self.ranks), Divergences()
        self._headroom, self._stragglers, self._trends = Headroom(), Stragglers(), Trends()
        self._after_stalls: list[CollectiveCall] = []
        self._shared, self._rounds = Shared(), Rounds(self.ranks)
        # Every rank's steps before this one have been judged.
        self.judged_step = 0

    def describe(self, number: int, manifest: RankManifest) -> None:
        """Introduce a rank, or tell how it has ended."""
        if number not in self.ranks:
            self.ranks[number] = Rank(number, manifest, self._shared)
        self.ranks[number].manifest = manifest
        self._world_size = max(self._world_size, manifest.world_size)
        self._rounds.all_are_known |= len(self.ranks) >= self._world_size
        self._rounds.note(self.ranks[number])

    def no_more_ranks(self) -> None:
        self._rounds.all_are_known = True

    def add(self, number: int, parcel: RankUpdate) -> None:
        self.take(number, parcel)
        self.advance()

    def take(self, number: int, parcel: RankUpdate) -> None:
        rank = self.ranks[number]
        self.num_records += parcel.num_records
        # Numbers are not lost with the rows, but the order of sends and receives is.
        is_trusted = not rank.has_lost_operations
        issued, completed = rank.add(parcel)
        self._after_stalls += [each for each in issued if each.after_stall][: MAX_DELAYS - len(self._after_stalls)]
        for match in self._matcher.add(issued, completed):
            if is_trusted and not any(self.ranks[each].has_lost_operations for each in match):
                self._mismatches.check(match)
        self._rounds.note(rank)

    def exhaust(self, number: int) -> None:
        self.ranks[number].exhaust()
        self._rounds.note(self.ranks[number])
        self.advance()

    def advance(self) -> None:
        """Judge the steps that all ranks have sent."""
        while steps := self._rounds.next():
            for check in (self._overflows, self._divergences, self._headroom, self._stragglers, self._trends):
                check.check(steps)
            self.judged_step = min(step.number for step in steps.values()) + 1
            for step in steps.values():
                if len(step.rank.past) > 1:
                    step.rank.past[-2].release()

    def findings(self, graph: WaitGraph | None = None) -> list[Finding]:
        graph = graph or WaitGraph(self.ranks)
        is_whole = all(rank.is_exhausted for rank in self.ranks.values())
        states = {rank.manifest.ending.state for rank in self.ranks.values()}
        has_ended = is_whole and states == {"returned"}
        open_matches = self._matcher.open_matches() if is_whole else []
        for match in open_matches:
            self._mismatches.check_unfinished(match)
        stuck = [found for found in (hangs.deadlock(graph, self._mismatches) or hangs.long_wait(graph),) if found]
        stuck += self._mismatches.suspects()
        is_explained = any(each.finding.severity == "error" for each in stuck)
        suspects = [
            *stuck,
            *crashes(graph, waiting_is_explained=is_explained),
            *self._overflows.suspects(has_ended=has_ended),
            *self._trends.suspects(has_ended=has_ended),
            *self_check.suspects({number: rank.checks for number, rank in self.ranks.items()}),
            *self._divergences.suspects(),
            *self._headroom.suspects,
            *self._stragglers.suspects.values(),
            *hangs.past_delays(self._after_stalls, self.ranks),
            *hangs.never_joined(open_matches, self.ranks),
            *map(Suspect, gaps(self.ranks, self._world_size if is_whole else 0, self.num_records > 0)),
            *map(Suspect, notices(self.ranks)),
        ]
        return rank_findings(suspects)
