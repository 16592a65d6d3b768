"""Copies that merely started equal have diverged. How the ranks use them tells replicas from shards and experts."""

import itertools
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from probe.analysis.finding import Severity
from probe.analysis.ingest.rank_updates import Row
from probe.analysis.state.collective_call import CollectiveCall
from probe.analysis.state.global_step import GlobalStep
from probe.analysis.state.records import Record
from probe.checks.replicas.snapshots import ParameterCopies, ParameterCopy, share_a_set
from probe.utils import formatting

# A step with more of them repeats its forward pass, and the first passes show how it goes.
MAX_MODULE_CALLS = 20_000
_COMBINING = ("all_reduce", "reduce_scatter", "all_gather", "reduce", "gather", "all_to_all")


class ForwardUse:
    """The forward pass around one parameter's module. It is cut into segments by the collectives of its ranks."""

    def __init__(self, copies: list[ParameterCopy], step: GlobalStep) -> None:
        self.module: str | None = copies[0].first.module
        self._copy = copies[0]
        self._steps = {copy.rank: step.by_rank[copy.rank] for copy in copies}
        self._step = self._steps[self._copy.rank]

    @cached_property
    def call(self) -> Row | None:
        """The module's first."""
        return next((call for call in self._module_calls if call["name"] == self.module), None)

    @cached_property
    def exchanges(self) -> list[CollectiveCall]:
        """The collectives of the forward pass that carry activations between these ranks."""
        return list(filter(self._is_exchange, self._step.collectives.values()))

    @cached_property
    def exchange_before(self) -> CollectiveCall | None:
        if self.call is None:
            return None
        return next((call for call in reversed(self.exchanges) if call.seq < self.call["seq"]), None)

    @cached_property
    def exchange_after(self) -> CollectiveCall | None:
        if self.call is None:
            return None
        return next((call for call in self.exchanges if call.seq > self.call["seq"]), None)

    @cached_property
    def segment(self) -> list[Row]:
        """The module calls between those two exchanges."""
        calls = self._module_calls
        if self.exchange_before:
            calls = [call for call in calls if call["seq"] > self.exchange_before.seq]
        if self.exchange_after:
            calls = [call for call in calls if call["seq"] < self.exchange_after.seq]
        return calls

    @cached_property
    def is_routed(self) -> bool:
        """Between the dispatch and the combine of a mixture of experts."""
        if self.call is None:
            return any(call.op == "all_to_all" for call in self.exchanges)
        before = self.exchange_before
        after = self.exchange_after
        if after is None or after.op != "all_to_all":
            return False
        if after.row["module"] == self.module:  # a layer that holds its expert's weights itself
            return True
        if before is None or before.op != "all_to_all":
            return False
        if self._is_around_module(before) and self._is_around_module(after):
            return True
        above_before = formatting.common_module(self.module, before.row["module"])
        above_after = formatting.common_module(self.module, after.row["module"])
        is_dispatch = self.exchanges.index(before) % 2 == 0
        return above_before == above_after and is_dispatch

    @property
    def output_is_gathered(self) -> bool:
        after = self.exchange_after
        if after is None or after.op != "all_gather":
            return False
        for output in self._forward(self._copy.rank, "output"):
            if output.name == self.module:
                return sum(after.row["input_numels"]) == output.numel
        return False

    @property
    def is_gathered(self) -> bool:
        """The parameter itself goes into an all-gather, as a shard does."""
        hashes = (self._copy.first.hash, self._copy.hash)
        return any(sent.role == "input" and sent.hash in hashes for sent in self._step.having("name", "all_gather"))

    @property
    def is_pipeline(self) -> bool:
        return any(call.is_p2p for step in self._steps.values() for call in step.collectives.values())

    def has_shared_input(self, name: str) -> bool:
        """Whether the ranks all give this module the same input."""
        hashes = {by_module.get(formatting.without_model(name)) for by_module in self._input_hashes}
        return len(hashes) == 1 and None not in hashes

    @cached_property
    def _module_calls(self) -> list[Row]:
        found: list[Row] = []
        for chunk in self._step.chunks:
            calls = chunk.calls.select(["seq", "parent", "kind", "name", "phase"]).to_pylist()
            found += [call for call in calls if call["kind"] == "module" and call["phase"] == "forward"]
            if len(found) >= MAX_MODULE_CALLS:
                break
        return found

    @cached_property
    def _input_hashes(self) -> list[dict[str, int]]:
        """For each rank, by module, that of its first input."""
        found = []
        for rank in self._steps:
            hashes: dict[str, int] = {}
            for record in self._forward(rank, "input"):
                hashes.setdefault(formatting.without_model(record.name), record.hash)
            found.append(hashes)
        return found

    def _forward(self, rank: int, role: str) -> Iterator[Record]:
        records = self._steps[rank].having("role", role)
        found = (record for record in records if record.kind == "module" and record.phase == "forward" and record.hash)
        return itertools.islice(found, MAX_MODULE_CALLS)

    def _is_exchange(self, call: CollectiveCall) -> bool:
        if call.seq >= (self._step.backward_seq or 0) or call.op not in _COMBINING:
            return False
        if "float" not in (call.row["dtype"] or "") or len(self._steps.keys() & call.group.member_set) < 2:
            return False
        if call.op == "all_to_all":
            return True
        start = self._module_calls[0]["seq"] if self._module_calls else 0
        return call.seq > start and sum(call.row["input_numels"]) > 1

    def _is_around_module(self, call: CollectiveCall) -> bool:
        return not call.row["module"] or f"{self.module}.".startswith(f"{call.row['module']}.")


class Inference(NamedTuple):
    """How sure it is that some copies are replicas, and why."""

    severity: Severity
    basis: str


class _Siblings(NamedTuple):
    """Of the model's other parameters that all the same ranks have."""

    num_shared: int
    num_replicated: int
    sharded_modules: set[str]


def infer_replicas(copies: list[ParameterCopy], step: GlobalStep, known: ParameterCopies) -> Inference | None:
    """None if the copies are meant to differ."""
    use = ForwardUse(copies, step)
    first = copies[0]
    num_siblings, num_replicated, sharded = _siblings(copies, known)
    if (first.started_constant and use.module in sharded) or use.is_routed or use.is_gathered:
        return None
    if use.is_pipeline and 2 * num_replicated < max(num_siblings, 1):
        return None
    seq = use.call["seq"] if use.call else 0
    shard_calls = [call for call in use.segment if call["name"] in sharded]
    follows_shard = any(call["seq"] < seq for call in shard_calls)
    shares_data = any(use.has_shared_input(call["name"]) for call in use.segment if call["seq"] <= seq)
    # Zeros and ones say nothing of a matrix, nor of a vector that works on a shard's output.
    may_be_shard = first.started_constant and (follows_shard or len(first.first.shape) > 1)
    if shares_data and use.exchange_after and (not shard_calls or (may_be_shard and not follows_shard)):
        return None  # the ranks work on the same data here and combine their results: each has a part of its own
    if shares_data and sharded:
        if not may_be_shard:
            return Inference("error", "they started equal, beside layers that are sharded from the start")
        if num_replicated:
            return Inference("warning", "they started equal, though as constants they may be shards")
        return None
    if num_replicated and (use.call or not use.exchanges):
        others = formatting.count(num_replicated, "other parameter")
        return Inference("error", f"they started equal, and {others} of the model stay in step")
    if use.output_is_gathered and sharded and not follows_shard:
        return Inference("error", "they started equal, and each works on one slice of the same sequence")
    if sharded and first.started_constant and not num_replicated:
        return None
    return Inference("warning", "they started equal, though nothing shows that they must stay so")


def _siblings(copies: list[ParameterCopy], known: ParameterCopies) -> _Siblings:
    first = copies[0]
    count = num_replicated = 0
    sharded_modules = set()
    for sibling in known.by_rank[first.rank].values():
        if sibling is first or _model_of(sibling) != _model_of(first):
            continue
        peers = _same_parameter(sibling, copies, known)
        if not peers:
            continue
        count += 1
        if share_a_set([sibling, *peers]):
            num_replicated += 1
        if _are_shards(peers):
            sharded_modules.add(sibling.first.module)
    return _Siblings(count, num_replicated, sharded_modules)


def _model_of(copy: ParameterCopy) -> str:
    return copy.name.partition(".")[0]


def _same_parameter(copy: ParameterCopy, like: list[ParameterCopy], known: ParameterCopies) -> list[ParameterCopy]:
    """The copies of the same name on all the ranks of `like`, or none."""
    path = formatting.without_model(copy.name)
    peers = []
    for other in like:
        peer = known.by_rank[other.rank].get(f"{_model_of(other)}.{path}")
        if peer is None:
            return []
        peers.append(peer)
    return peers


def _are_shards(peers: list[ParameterCopy]) -> bool:
    """They started with other values, or have a placement."""
    starts = {(peer.first.hash, peer.first.placement and peer.rank) for peer in peers}
    return len(starts) > 1 and not share_a_set(peers)
