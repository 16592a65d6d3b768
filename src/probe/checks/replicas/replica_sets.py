"""Works out which copies must be equal. The same name and shape are no evidence."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable

import numpy as np

from probe.analysis.alignment.step_alignment import Round
from probe.analysis.ingest.rank_updates import Row
from probe.analysis.state.rank import Rank
from probe.analysis.state.rank_step import Step
from probe.analysis.state.records import Record
from probe.checks.replicas.infer_sharding import Usage
from probe.checks.replicas.snapshots import Copy, ReplicaSet, Sighting
from probe.storage.schema import DECLARED_AXIS
from probe.utils import formatting
from probe.utils.globs import matches
from probe.utils.ranges import Ranges

_EQUALISING = ("broadcast", "all_reduce", "all_gather", "send", "recv")


class Replicas:
    def __init__(self) -> None:
        self.sets: list[ReplicaSet] = []
        # Copies that started equal, with no proof yet that they must stay so.
        self.candidates: list[list[Copy]] = []
        self._by_key: dict[Hashable, Copy] = {}
        self._declared: dict[tuple[int, str], Hashable] = {}
        self._models: dict[int, int] = {}
        self._meshes: dict[int, tuple[int, dict[int, int]]] = {}
        self._keeper = ""
        self._num_declared: Counter[Hashable] = Counter()

    def learn(self, steps: Round, sightings: list[Sighting]) -> None:
        for step in steps.values():
            for event in step.replica_events:
                self._note_declaration(step.rank.number, event)
        for sighting in sightings:
            copy = sighting.copy
            if sighting.is_new:
                self._learn_from_metadata(copy, sighting.step.rank)
            key = self._declared.pop((copy.rank, copy.name), False) if self._declared else False
            if key is None:
                copy.is_exempt = True
            elif key:
                self._join_by(key, copy, f"{self._keeper} keeps them equal")
        self._learn_from_gradients(sightings)
        self._learn_from_collectives(steps, sightings)
        self._find_candidates([each for each in sightings if each.is_new], steps)
        self.sets = [each for each in self.sets if each.copies]

    def _note_declaration(self, rank: int, event: Row) -> None:
        if id(event) not in self._models:  # ranks share the event's object
            self._models[id(event)] = hash((event["members"], tuple(map(formatting.without_model, event["equal"]))))
        model, self._keeper = self._models[id(event)], event["by"]
        self._num_declared[rank, model] += 1
        for index, name in enumerate(event["equal"]):
            self._declared[rank, name] = (model, self._num_declared[rank, model], index)
        self._declared |= {(rank, name): None for name in event["local"]}

    def _learn_from_metadata(self, copy: Copy, rank: Rank) -> None:
        config = rank.manifest.config
        copy.is_exempt |= any(matches(glob, copy.name) for glob in config.get("not_replicas", ()))
        for index, declared in enumerate(config.get("replicas", ())):
            if any(matches(glob, copy.name) for glob in declared["names"]) and copy.rank in Ranges.parse(
                declared["ranks"]
            ):
                name = None if declared["tied"] else formatting.without_model(copy.name)
                self._join_by(("declared", index, name), copy, "they are declared in `replicas`")
        placement = rank.placements.get(copy.first.placement)
        copy.is_dtensor = copy.first.placement is not None and not (placement and _is_declared(placement))
        kinds = placement["placements"] if placement else ()
        if placement is None or "Replicate" not in kinds or any(kind.startswith("Partial") for kind in kinds):
            return
        members = placement["mesh_ranks"]
        if id(members) not in self._meshes:
            self._meshes[id(members)] = (hash(members), {member: index for index, member in enumerate(members)})
        mesh, indices = self._meshes[id(members)]
        if copy.rank in indices:
            coordinate = np.unravel_index(indices[copy.rank], placement["mesh_shape"])
            shard = tuple(int(index) for index, kind in zip(coordinate, kinds, strict=True) if kind != "Replicate")
            key = ("dtensor", copy.name, mesh, kinds, shard)
            self._join_by(key, copy, "their DTensor placement is Replicate")

    def _learn_from_gradients(self, sightings: list[Sighting]) -> None:
        by_hash: dict[int, list[Sighting]] = defaultdict(list)
        for sighting in sightings:
            if sighting.grad:
                by_hash[sighting.grad].append(sighting)
        for same in by_hash.values():
            first = same[0].copy.replicas
            if len(same) < 2 or (first is not None and all(each.copy.replicas is first for each in same)):
                continue
            gradient = same[0].record("grad")
            if gradient is None or not _is_telling(gradient):
                continue
            # Two biases that are added have one gradient, so other names count only for one matrix on each rank.
            any_name = len(gradient.shape) > 1 and len({each.copy.rank for each in same}) == len(same)
            groups: dict[Hashable, list[Copy]] = defaultdict(list)
            for copy in (each.copy for each in same if not each.copy.is_dtensor):
                groups[None if any_name else formatting.without_model(copy.name), tuple(copy.first.shape)].append(copy)
            for copies in groups.values():
                if len({copy.rank for copy in copies}) == len(copies):
                    self._join(copies, "they are given bit-equal gradients")

    def _learn_from_collectives(self, steps: Round, sightings: list[Sighting]) -> None:
        written: dict[int, dict[int | None, list[Copy]]] = defaultdict(lambda: defaultdict(list))
        for each in sightings:
            if each.is_new and each.copy.is_trained and not each.copy.started_constant:
                written[each.copy.rank][each.before].append(each.copy)
        groups: dict[Hashable, tuple[str, list[Copy]]] = {}
        for number, by_hash in written.items():
            step = steps[number]
            for record in step.having("kind", "collective"):
                operation, copies = step.operations.get(record.call), by_hash.get(record.hash, [])
                # Several parameters with these bits are clones, and the collective's target can't be told.
                if not operation or len(copies) != 1 or copies[0].is_dtensor:
                    continue
                if operation.op in _EQUALISING and (operation.op != "all_gather" or record.role == "output"):
                    key = (id(operation.match), record.hash)
                    groups.setdefault(key, (operation.title, []))[1].append(copies[0])
        for title, copies in groups.values():
            copies = list(dict.fromkeys(copies))
            if len(copies) > 1 and not _share_a_set(copies) and not Usage(copies, steps).is_routed:
                self._join(copies, f"{title} made them equal")

    def _find_candidates(self, sightings: list[Sighting], steps: Round) -> None:
        by_name: dict[Hashable, list[Copy]] = defaultdict(list)
        by_value: dict[Hashable, list[Copy]] = defaultdict(list)
        for copy in (each.copy for each in sightings if not each.copy.is_dtensor):
            value = (tuple(copy.first.shape), copy.first.hash)
            if math.prod(value[0]) and not copy.is_exempt:
                by_name[formatting.without_model(copy.name), value].append(copy)
                if not copy.started_constant and copy.is_trained:
                    by_value[value].append(copy)
        for copies in by_value.values():
            is_embedding = {"Embedding" in _module_type(copy, steps[copy.rank]) for copy in copies}
            if len(is_embedding) == 2 and len({copy.rank for copy in copies}) == len(copies):
                self._join(copies, "an embedding and a projection that start with the same random values are tied")
        for copies in by_name.values():
            if len({copy.rank for copy in copies}) == len(copies) > 1 and not _share_a_set(copies):
                self.candidates.append(copies)

    def _join_by(self, key: Hashable, copy: Copy, basis: str) -> None:
        self._join([self._by_key.setdefault(key, copy), copy], basis)

    def _join(self, copies: Iterable[Copy], basis: str) -> None:
        copies = [copy for copy in dict.fromkeys(copies) if not copy.is_exempt]
        if len(copies) < 2:
            return
        target = next((copy.replicas for copy in copies if copy.replicas), None)
        if target is None:
            self.sets.append(target := ReplicaSet([], basis))
        for copy in copies:
            if copy.replicas is not target:
                source = copy.replicas
                moved = source.copies if source else [copy]
                if source:
                    source.copies, target.has_parted = [], target.has_parted or source.has_parted
                for each in moved:
                    each.replicas = target
                target.copies += moved
                target.was_equal = False


def _is_declared(placement: Row) -> bool:
    return list(placement["mesh_axes"] or ()) == [DECLARED_AXIS]


def _share_a_set(copies: list[Copy]) -> bool:
    return copies[0].replicas is not None and all(copy.replicas is copies[0].replicas for copy in copies)


def _is_telling(gradient: Record) -> bool:
    """Whether two ranks could not have come by these bits on their own, as they can by zeros or a count."""
    if gradient.num_nan or gradient.num_inf or gradient.min is None:
        return False
    return any(math.frexp(value)[0] * 64 % 1 for value in (gradient.min, gradient.max, gradient.mean)) and (
        gradient.min != gradient.max or math.prod(gradient.shape) == 1
    )


def _module_type(copy: Copy, step: Step) -> str:
    return step.rank.modules.get(copy.first.module, {}).get("type", "")
