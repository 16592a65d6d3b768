"""Works out which copies must be equal. The same name and shape are no evidence."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping

import numpy as np

from probe.analysis.ingest.rank_updates import Row
from probe.analysis.state.collective_call import CollectiveCall
from probe.analysis.state.global_step import GlobalStep
from probe.analysis.state.identity_cache import IdentityCache
from probe.analysis.state.rank_metadata import RankMetadata
from probe.analysis.state.rank_step import RankStep
from probe.analysis.state.records import Record
from probe.checks.replicas.infer_sharding import ForwardUse
from probe.checks.replicas.snapshots import ParameterCopy, ReplicaSet, Snapshot, are_on_distinct_ranks, share_a_set
from probe.storage.events import ReplicaDeclaration
from probe.storage.schema import DECLARED_AXIS, MASTER_SUFFIX
from probe.utils import formatting
from probe.utils.globs import matches
from probe.utils.ranges import Ranges

_EQUALISING = ("broadcast", "all_reduce", "all_gather", "send", "recv")
_BY_MASTERS = "their master weights are replicas"


class ReplicaSets:
    """Joins copies into sets, on the evidence of declarations, placements, gradients and collectives."""

    def __init__(self) -> None:
        self.sets: list[ReplicaSet] = []
        # Copies that started equal, with no proof yet that they must stay so.
        self.candidates: list[list[ParameterCopy]] = []
        self._first_with_key: dict[Hashable, ParameterCopy] = {}
        # By rank and name, until that copy is seen: the key that joins it to its peers, or None for a local one.
        self._declared: dict[tuple[int, str], Hashable] = {}
        self._declared_by = ""
        # In the step in hand.
        self._has_joined = False
        self._num_declarations: Counter[tuple[int, int]] = Counter()
        self._models: dict[Hashable, int] = {}
        # Ranks share these objects, so what follows from one is worked out once, by its id.
        self._model_keys: dict[int, tuple[ReplicaDeclaration, int]] = IdentityCache()
        self._meshes: dict[int, tuple[int, dict[int, int]]] = IdentityCache()

    def copy_ranks(self, sources: Mapping[int, int], clones: Mapping[ParameterCopy, list[ParameterCopy]]) -> None:
        """Each clone is in all that its original is in."""
        for copies in (*(replicas.copies for replicas in self.sets), *self.candidates):
            copies += [clone for copy in copies for clone in clones.get(copy, ())]
            copies.sort(key=lambda copy: copy.rank)
        ranks_by_source = defaultdict(list)
        for rank, source in sources.items():
            ranks_by_source[source].append(rank)
        for (source, name), key in list(self._declared.items()):
            self._declared |= {(rank, name): key for rank in ranks_by_source[source]}
        for (source, model), count in list(self._num_declarations.items()):
            self._num_declarations.update({(rank, model): count for rank in ranks_by_source[source]})

    def add_declarations(self, steps: Mapping[int, RankStep]) -> None:
        for number, own in steps.items():
            for declaration in own.events_of(ReplicaDeclaration):
                self._add_declaration(number, declaration)

    def learn(self, step: GlobalStep, snapshots: list[Snapshot]) -> None:
        new = [snapshot for snapshot in snapshots if snapshot.is_new]
        for snapshot in snapshots:
            if snapshot.is_new:
                self._learn_from_options(snapshot.copy, snapshot.step.rank)
                self._learn_from_placement(snapshot.copy, snapshot.step.rank)
            if self._declared:
                self._learn_from_declaration(snapshot.copy)
        self._learn_from_gradients(snapshots)
        self._learn_from_collectives(step, new)
        self._find_candidates(step, new)
        if self._has_joined:
            self._learn_from_masters(snapshots)
            self._has_joined = False
        self.sets = [replicas for replicas in self.sets if replicas.copies]

    def _add_declaration(self, rank: int, declaration: ReplicaDeclaration) -> None:
        if id(declaration) not in self._model_keys:
            paths = tuple(map(formatting.without_model, declaration.equal))
            model = self._models.setdefault((declaration.members, paths), len(self._models))
            self._model_keys[id(declaration)] = (declaration, model)
        _, model = self._model_keys[id(declaration)]
        self._declared_by = declaration.by
        self._num_declarations[rank, model] += 1
        for index, name in enumerate(declaration.equal):
            self._declared[rank, name] = (model, self._num_declarations[rank, model], index)
        for name in declaration.local:
            self._declared[rank, name] = None

    def _learn_from_declaration(self, copy: ParameterCopy) -> None:
        if (copy.rank, copy.name) not in self._declared:
            return
        key = self._declared.pop((copy.rank, copy.name))
        if key is None:
            copy.is_exempt = True
        else:
            self._join_by(key, copy, f"{self._declared_by} keeps them equal")

    def _learn_from_options(self, copy: ParameterCopy, rank: RankMetadata) -> None:
        copy.is_exempt |= _matches_any(rank.config.get("not_replicas", ()), copy.name)
        for index, option in enumerate(rank.config.get("replicas", ())):
            if _matches_any(option["names"], copy.name) and copy.rank in Ranges.parse(option["ranks"]):
                name = None if option["tied"] else formatting.without_model(copy.name)
                self._join_by(("declared", index, name), copy, "they are declared in `replicas`")

    def _learn_from_placement(self, copy: ParameterCopy, rank: RankMetadata) -> None:
        placement = rank.placements.get(copy.first.placement)
        copy.is_dtensor = copy.first.placement is not None and not (placement and _is_declared(placement))
        if placement is None:
            return
        kinds = placement["placements"]
        if "Replicate" not in kinds or any(kind.startswith("Partial") for kind in kinds):
            return
        members = placement["mesh_ranks"]
        if id(members) not in self._meshes:
            self._meshes[id(members)] = (hash(members), {member: index for index, member in enumerate(members)})
        mesh, indices = self._meshes[id(members)]
        if copy.rank in indices:
            coordinate = np.unravel_index(indices[copy.rank], placement["mesh_shape"])
            shard = tuple(int(index) for index, kind in zip(coordinate, kinds, strict=True) if kind != "Replicate")
            self._join_by(("dtensor", copy.name, mesh, kinds, shard), copy, "their DTensor placement is Replicate")

    def _learn_from_gradients(self, snapshots: list[Snapshot]) -> None:
        by_gradient: dict[int, list[Snapshot]] = defaultdict(list)
        for snapshot in snapshots:
            if snapshot.grad:
                by_gradient[snapshot.grad].append(snapshot)
        for same in by_gradient.values():
            copies = [snapshot.copy for snapshot in same]
            if len(copies) < 2 or share_a_set(copies):
                continue
            gradient = same[0].record("grad")
            if gradient is not None and is_telling(gradient):
                self._join_equal_gradients(copies, gradient)

    def _join_equal_gradients(self, copies: list[ParameterCopy], gradient: Record) -> None:
        # Two biases that are added have one gradient, so other names count only for one matrix on each rank.
        ignores_names = len(gradient.shape) > 1 and are_on_distinct_ranks(copies)
        groups: dict[Hashable, list[ParameterCopy]] = defaultdict(list)
        for copy in copies:
            if not copy.is_dtensor:
                name = None if ignores_names else formatting.without_model(copy.name)
                groups[name, tuple(copy.first.shape)].append(copy)
        for group in groups.values():
            if are_on_distinct_ranks(group):
                self._join(group, "they are given bit-equal gradients")

    def _learn_from_collectives(self, step: GlobalStep, new: list[Snapshot]) -> None:
        by_rank_and_hash: dict[int, dict[int | None, list[ParameterCopy]]] = defaultdict(lambda: defaultdict(list))
        for snapshot in new:
            copy = snapshot.copy
            if copy.is_trained and not copy.started_constant:
                by_rank_and_hash[copy.rank][snapshot.before].append(copy)
        # By match and hash: the call's title, and the copies that went through it.
        groups: dict[Hashable, tuple[str, list[ParameterCopy]]] = {}
        for number, by_hash in by_rank_and_hash.items():
            own = step.by_rank[number]
            for record in own.having("kind", "collective"):
                call = own.collectives.get(record.call)
                copies = by_hash.get(record.hash, [])
                # Several parameters with these bits are clones, and the collective's target can't be told.
                if call and len(copies) == 1 and not copies[0].is_dtensor and _equalises(call, record):
                    _, group = groups.setdefault((id(call.match), record.hash), (call.title, []))
                    group.append(copies[0])
        for title, group in groups.values():
            copies = list(dict.fromkeys(group))
            if len(copies) > 1 and not share_a_set(copies) and not ForwardUse(copies, step).is_routed:
                self._join(copies, f"{title} made them equal")

    def _learn_from_masters(self, snapshots: list[Snapshot]) -> None:
        """The model's own copies have no gradient to go by."""
        by_name = {(snapshot.copy.rank, snapshot.copy.name): snapshot.copy for snapshot in snapshots}
        for replicas in list(self.sets):
            masters = [copy for copy in replicas.copies if copy.name.endswith(MASTER_SUFFIX)]
            keys = [(master.rank, master.name.removesuffix(MASTER_SUFFIX)) for master in masters]
            copies = [by_name[key] for key in keys if key in by_name]
            if len({tuple(copy.first.shape) for copy in copies}) != 1 or share_a_set(copies):
                continue
            self._join(copies, _BY_MASTERS)
            joined = copies[0].replicas
            if joined is not None and len(copies) > 1 and _BY_MASTERS not in joined.basis:
                joined.basis += f", or {_BY_MASTERS}"

    def _find_candidates(self, step: GlobalStep, new: list[Snapshot]) -> None:
        by_name: dict[Hashable, list[ParameterCopy]] = defaultdict(list)
        by_value: dict[Hashable, list[ParameterCopy]] = defaultdict(list)
        for snapshot in new:
            copy = snapshot.copy
            if copy.is_dtensor or copy.is_exempt or not math.prod(copy.first.shape):
                continue
            value = (tuple(copy.first.shape), copy.first.hash)
            by_name[formatting.without_model(copy.name), value].append(copy)
            if copy.is_trained and not copy.started_constant:
                by_value[value].append(copy)
        for copies in by_value.values():
            num_embeddings = sum(_is_embedding(copy, step.by_rank[copy.rank].rank) for copy in copies)
            if 0 < num_embeddings < len(copies) and are_on_distinct_ranks(copies):
                self._join(copies, "an embedding and a projection that start with the same random values are tied")
        for copies in by_name.values():
            if len(copies) > 1 and are_on_distinct_ranks(copies) and not share_a_set(copies):
                self.candidates.append(copies)

    def _join_by(self, key: Hashable, copy: ParameterCopy, basis: str) -> None:
        self._join([self._first_with_key.setdefault(key, copy), copy], basis)

    def _join(self, copies: Iterable[ParameterCopy], basis: str) -> None:
        copies = [copy for copy in dict.fromkeys(copies) if not copy.is_exempt]
        if len(copies) < 2:
            return
        target = next((copy.replicas for copy in copies if copy.replicas), None)
        if target is None:
            target = ReplicaSet([], basis)
            self.sets.append(target)
        for copy in copies:
            if copy.replicas is not target:
                _move(copy, target)
                self._has_joined = True


def _move(copy: ParameterCopy, target: ReplicaSet) -> None:
    """Along with all of its own set."""
    moved = [copy]
    if source := copy.replicas:
        moved = source.copies
        source.copies = []
        target.has_diverged |= source.has_diverged
    for other in moved:
        other.replicas = target
    target.copies += moved
    target.was_equal = False


def _matches_any(patterns: Iterable[str], name: str) -> bool:
    return any(matches(pattern, name) for pattern in patterns)


def _is_declared(placement: Row) -> bool:
    return list(placement["mesh_axes"] or ()) == [DECLARED_AXIS]


def _equalises(call: CollectiveCall, record: Record) -> bool:
    """Whether all ranks of the call end up with this tensor. What goes into an all-gather is a shard."""
    return call.op in _EQUALISING and (call.op != "all_gather" or record.role == "output")


def is_telling(record: Record) -> bool:
    """Whether two ranks could not have come by these bits on their own, as they can by zeros or a count."""
    if record.num_nan or record.num_inf or record.min is None:
        return False
    if record.min == record.max and math.prod(record.shape) != 1:
        return False
    return not all(map(_is_round, (record.min, record.max, record.mean)))


def _is_round(value: float) -> bool:
    """Whether it has at most six significant bits."""
    mantissa, _ = math.frexp(value)
    return not mantissa * 64 % 1


def _is_embedding(copy: ParameterCopy, rank: RankMetadata) -> bool:
    return "Embedding" in rank.modules.get(copy.first.module, {}).get("type", "")
