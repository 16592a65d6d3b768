"""The latest state of all ranks that share a default process group."""

from probe.analysis.alignment.agreement import AgreementTracker
from probe.analysis.alignment.matching import Matcher
from probe.analysis.alignment.wait_graph import WaitGraph
from probe.analysis.finding import Finding
from probe.analysis.state.chunks import TableCache
from probe.analysis.state.cohorts import Cohorts
from probe.analysis.state.collective_call import Match
from probe.analysis.state.interning import Interner
from probe.analysis.state.rank import NewCalls, Rank
from probe.analysis.state.spill import Spill
from probe.analysis.state.timings import Timings
from probe.storage.manifest import RankManifest
from probe.storage.reader.stored_run import StoredRun


class World:
    """What a check can know besides the step in hand. A rank that hangs ends no step, so hangs are judged from this."""

    def __init__(self, min_ranks_for_cohorts: int | None = None) -> None:
        self.ranks: dict[int, Rank] = {}
        self.size = 0
        self.num_records = 0
        self.agreement = AgreementTracker()
        self.cohorts = Cohorts(min_ranks_for_cohorts)
        self.timings = Timings()
        # The matches that some rank never joined. They are known once the world is complete.
        self.unfinished_matches: list[Match] = []
        # What the built-in checks have said, unranked. While a verdict is being made, only those asked so far.
        self.findings: list[Finding] = []
        # How far the count of a resumed job's optimizer is ahead of the steps' numbers.
        self.step_offset = 0
        # The run and this world's name in it, where it is read from files.
        self.stored_in: tuple[StoredRun, str] | None = None
        self._matcher = Matcher()
        self._interner = Interner()
        self._cache = TableCache()
        self._spill = Spill()
        self._expects_more_ranks = True
        self._wait_graph: WaitGraph | None = None

    def __getstate__(self) -> dict[str, object]:
        """A store's address may hold credentials."""
        return vars(self) | {"stored_in": None}

    @property
    def has_all_ranks(self) -> bool:
        return not self._expects_more_ranks or len(self.ranks) >= self.size > 0

    @property
    def is_complete(self) -> bool:
        """No more rows will come. The job itself may still be running, if this is a look at its files."""
        return self.has_all_ranks and all(rank.is_exhausted for rank in self.ranks.values())

    @property
    def has_returned(self) -> bool:
        """Whether the job has run to its end on every rank."""
        return self.is_complete and {rank.state for rank in self.ranks.values()} == {"returned"}

    @property
    def are_collectives_in_step(self) -> bool:
        """Whether the next step's can be matched among themselves."""
        return self.agreement.is_clear and not self._matcher.has_open_transfers

    @property
    def wait_graph(self) -> WaitGraph:
        if self._wait_graph is None:
            self._wait_graph = WaitGraph(self.ranks)
        return self._wait_graph

    def describe(self, number: int, manifest: RankManifest) -> Rank:
        """Introduce a rank, or tell how it has ended."""
        if number not in self.ranks:
            self.ranks[number] = Rank(number, manifest, self._interner, self._cache, self._spill)
        self.ranks[number].manifest = manifest
        self.size = max(self.size, manifest.world_size)
        return self.ranks[number]

    def expect_no_more_ranks(self) -> None:
        self._expects_more_ranks = False

    def match(self, new_calls: NewCalls, *, is_trusted: bool) -> None:
        """Lost rows leave the numbers of collectives intact, but not the order of sends and receives."""
        for match in self._matcher.add(new_calls):
            if is_trusted and not any(self.ranks[number].has_lost_collectives for number in match):
                self.agreement.add(match)

    def start_verdict(self) -> None:
        """Bring all that is derived from the ranks' state up to date."""
        self.findings = []
        self._wait_graph = None
        if self.is_complete:
            self.unfinished_matches = self._matcher.open_matches()
            for match in self.unfinished_matches:
                self.agreement.add_unfinished(match)
