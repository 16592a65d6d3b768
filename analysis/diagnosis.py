"""Takes the ranks' rows as they come, in any order between ranks, and knows the findings at any time."""

from probe.storage.manifest import RankManifest
from probe.storage.schema import Batch

from . import hangs
from .causes import rank_findings
from .crashes import crashes
from .divergence import Divergences
from .finding import Finding, Suspect
from .gaps import gaps
from .headroom import Headroom
from .matching import Matcher
from .mismatches import Mismatches
from .overflow import Overflows
from .rank import Operation, Rank
from .rounds import next_round
from .stragglers import Stragglers
from .waits import WaitGraph

MAX_DELAYS = 1000


class Diagnosis:
    """Of one world: the ranks that share a default process group."""

    def __init__(self) -> None:
        self.ranks: dict[int, Rank] = {}
        self.num_records = 0
        self._world_size = 0
        self._matcher, self._mismatches = Matcher(), Mismatches()
        self._overflows, self._divergences = Overflows(self.ranks), Divergences()
        self._headroom, self._stragglers = Headroom(), Stragglers()
        self._after_stalls: list[Operation] = []
        self._all_are_known = False

    def describe(self, number: int, manifest: RankManifest) -> None:
        """Introduce a rank, or tell how it has ended."""
        self.ranks.setdefault(number, Rank(number, manifest)).manifest = manifest
        self._world_size = max(self._world_size, manifest.world_size)
        self._all_are_known |= len(self.ranks) >= self._world_size

    def no_more_ranks(self) -> None:
        self._all_are_known = True

    def add(self, number: int, batch: Batch, damage: list[str] | None = None) -> None:
        rank = self.ranks[number]
        rank.damage += damage or ()
        self.num_records += batch["records"].num_rows if "records" in batch else 0
        # Numbers are not lost with the rows, but the order of sends and receives is.
        is_trusted = not rank.has_lost_operations
        issued, completed = rank.add(batch)
        self._after_stalls += [each for each in issued if each.after_stall][: MAX_DELAYS - len(self._after_stalls)]
        for match in self._matcher.add(issued, completed):
            if is_trusted and not any(self.ranks[each].has_lost_operations for each in match):
                self._mismatches.check(match)
        self._advance()

    def exhaust(self, number: int) -> None:
        self.ranks[number].exhaust()
        self._advance()

    def _advance(self) -> None:
        while steps := next_round(self.ranks, all_are_known=self._all_are_known):
            for check in (self._overflows, self._divergences, self._headroom, self._stragglers):
                check.check(steps)
            for step in steps.values():
                if len(step.rank.past) > 1:
                    step.rank.past[-2].release()

    @property
    def is_deadlocked(self) -> bool:
        return bool(WaitGraph(self.ranks).stuck)

    @property
    def has_timed_out(self) -> bool:
        found = hangs.long_wait(WaitGraph(self.ranks))
        return found is not None and found.finding.severity == "error"

    @property
    def waiting_ranks(self) -> list[int]:
        return list(WaitGraph(self.ranks).waits)

    def findings(self) -> list[Finding]:
        graph = WaitGraph(self.ranks)
        is_whole = all(rank.is_exhausted for rank in self.ranks.values())
        states = {rank.manifest.ending.state for rank in self.ranks.values()}
        open_matches = self._matcher.open_matches() if is_whole else []
        for match in open_matches:
            self._mismatches.check_unfinished(match)
        stuck = [found for found in (hangs.deadlock(graph, self._mismatches) or hangs.long_wait(graph),) if found]
        stuck += self._mismatches.suspects()
        is_explained = any(each.finding.severity == "error" for each in stuck)
        suspects = [
            *stuck,
            *crashes(graph, waiting_is_explained=is_explained),
            *self._overflows.suspects(has_ended=is_whole and states == {"returned"}),
            *self._divergences.suspects(),
            *self._headroom.suspects,
            *self._stragglers.suspects.values(),
            *hangs.past_delays(self._after_stalls, self.ranks),
            *hangs.never_joined(open_matches, self.ranks),
            *map(Suspect, gaps(self.ranks, self._world_size if is_whole else 0)),
        ]
        return rank_findings(suspects)
