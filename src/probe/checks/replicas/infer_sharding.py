"""Copies that merely started equal have parted. How the ranks use them tells replicas from shards and experts."""

from functools import cached_property

from probe.analysis.alignment.step_alignment import Round
from probe.analysis.finding import Severity
from probe.analysis.ingest.rank_updates import Row
from probe.analysis.state.collective_call import CollectiveCall
from probe.analysis.state.records import Record
from probe.checks.replicas.snapshots import Copies, Copy
from probe.storage.schema import P2P_OPS
from probe.utils import formatting

_COMBINING = ("all_reduce", "reduce_scatter", "all_gather", "reduce", "gather", "all_to_all")


class Usage:
    """The forward pass around one parameter's module. It is cut into segments by the collectives of its ranks."""

    def __init__(self, copies: list[Copy], steps: Round) -> None:
        self.copies, self.steps = copies, steps
        self.ranks = {copy.rank for copy in copies}
        self.module: str | None = copies[0].first.module
        self.step = steps[copies[0].rank]

    @cached_property
    def calls(self) -> list[Row]:
        calls = self.step.calls.select(["seq", "parent", "kind", "name", "phase"]).to_pylist()
        return [call for call in calls if call["kind"] == "module" and call["phase"] == "forward"]

    @cached_property
    def call(self) -> Row | None:
        return next((call for call in self.calls if call["name"] == self.module), None)

    @cached_property
    def exchanges(self) -> list[CollectiveCall]:
        """The collectives of the forward pass that carry activations between these ranks."""
        start, end = self.calls[0]["seq"] if self.calls else 0, self.step.backward_seq or 0
        return [
            each
            for each in self.step.operations.values()
            if (start < each.seq < end or (each.op == "all_to_all" and each.seq < end))
            and each.op in _COMBINING
            and "float" in (each.row["dtype"] or "")
            and (each.op == "all_to_all" or sum(each.row["input_numels"]) > 1)
            and len(self.ranks.intersection(each.group.members)) > 1
        ]

    @cached_property
    def bounds(self) -> tuple[CollectiveCall | None, CollectiveCall | None]:
        seq = self.call["seq"] if self.call else None
        if seq is None:
            return None, None
        before = [each for each in self.exchanges if each.seq < seq]
        return before[-1] if before else None, next((each for each in self.exchanges if each.seq > seq), None)

    @cached_property
    def segment(self) -> list[Row]:
        first, last = self.bounds
        return [
            call
            for call in self.calls
            if (not first or first.seq < call["seq"]) and (not last or call["seq"] < last.seq)
        ]

    @cached_property
    def is_routed(self) -> bool:
        """Between the dispatch and the combine of a mixture of experts."""
        first, last = self.bounds
        if self.call is None:
            return any(each.op == "all_to_all" for each in self.exchanges)
        if last and last.op == "all_to_all" and last.row["module"] == self.module:
            return True  # a layer that holds its expert's weights itself
        if not (first and last and first.op == last.op == "all_to_all"):
            return False
        inside = [
            f"{self.module}.".startswith(f"{each.row['module']}.") or not each.row["module"] for each in (first, last)
        ]
        shared = [formatting.common_module(self.module, each.row["module"]) for each in (first, last)]
        return all(inside) or (shared[0] == shared[1] and self.exchanges.index(first) % 2 == 0)

    def has_shared_input(self, name: str) -> bool:
        """Whether the ranks all give this module the same input."""
        inputs = [self._inputs[rank].get(formatting.without_model(name)) for rank in self.ranks]
        return inputs[0] is not None and len(set(inputs)) == 1

    @cached_property
    def _inputs(self) -> dict[int, dict[str, int]]:
        return {
            rank: {formatting.without_model(each.name): each.hash for each in reversed(self._forward(rank, "input"))}
            for rank in self.ranks
        }

    def _forward(self, rank: int, role: str) -> list[Record]:
        records = self.steps[rank].having("role", role)
        return [each for each in records if each.kind == "module" and each.phase == "forward" and each.hash]

    @property
    def output_is_gathered(self) -> bool:
        last, own = (
            self.bounds[1],
            [each for each in self._forward(self.copies[0].rank, "output") if each.name == self.module],
        )
        return bool(last and own and last.op == "all_gather" and sum(last.row["input_numels"]) == own[0].numel)

    @property
    def is_gathered(self) -> bool:
        """The parameter itself goes into an all-gather, as a shard does."""
        sent = [each for each in self.step.having("name", "all_gather") if each.role == "input"]
        return any(each.hash in (self.copies[0].first.hash, self.copies[0].hash) for each in sent)

    @property
    def is_pipeline(self) -> bool:
        return any(each.op in P2P_OPS for rank in self.ranks for each in self.steps[rank].operations.values())


def judge(copies: list[Copy], steps: Round, known: Copies) -> tuple[Severity, str] | None:
    """How sure it is that these are replicas, and why. None if they are meant to differ."""
    usage, first = Usage(copies, steps), copies[0]
    model = first.name.partition(".")[0]
    siblings = {
        copy: peers
        for name, copy in known.by_rank[first.rank].items()
        if name.partition(".")[0] == model and copy is not first and (peers := _peers(copy, copies, known))
    }
    in_step = [
        copy for copy, peers in siblings.items() if copy.replicas and all(p.replicas is copy.replicas for p in peers)
    ]
    sharded = {copy.first.module for copy, peers in siblings.items() if _are_shards(peers)}
    if (first.started_constant and usage.module in sharded) or usage.is_routed or usage.is_gathered:
        return None
    if usage.is_pipeline and 2 * len(in_step) < max(len(siblings), 1):
        return None
    seq = usage.call["seq"] if usage.call else 0
    shards = [call for call in usage.segment if call["name"] in sharded]
    follows_shard = any(call["seq"] < seq for call in shards)
    shares_data = any(usage.has_shared_input(call["name"]) for call in usage.segment if call["seq"] <= seq)
    # Zeros and ones say nothing of a matrix, nor of a vector that works on a shard's output.
    may_be_shard = first.started_constant and (follows_shard or len(first.first.shape) > 1)
    if shares_data and usage.bounds[1] and (not shards or (may_be_shard and not follows_shard)):
        return None  # the ranks work on the same data here and combine their results: each has a part of its own
    if shares_data and sharded and may_be_shard:
        return ("warning", "they started equal, though as constants they may be shards") if in_step else None
    if shares_data and sharded:
        return "error", "they started equal, beside layers that are sharded from the start"
    if in_step and (usage.call or not usage.exchanges):
        return (
            "error",
            f"they started equal, and {formatting.count(len(in_step), 'other parameter')} of the model stay in step",
        )
    if usage.output_is_gathered and sharded and not follows_shard:
        return "error", "they started equal, and each works on one slice of the same sequence"
    if sharded and first.started_constant and not in_step:
        return None
    return "warning", "they started equal, though nothing shows that they must stay so"


def _peers(copy: Copy, like: list[Copy], known: Copies) -> list[Copy] | None:
    """The copies of the same name on the ranks of `like`."""
    path = formatting.without_model(copy.name)
    peers = [known.by_rank[each.rank].get(f"{each.name.partition('.')[0]}.{path}") for each in like]
    return None if None in peers else [peer for peer in peers if peer]


def _are_shards(peers: list[Copy]) -> bool:
    return len({(peer.first.hash, peer.first.placement and peer.rank) for peer in peers}) > 1 and not (
        peers[0].replicas and all(peer.replicas is peers[0].replicas for peer in peers)
    )
