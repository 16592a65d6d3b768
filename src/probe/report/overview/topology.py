"""A world's modules, process groups and device meshes, and how its parameters are placed."""

import re
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from probe.analysis.ingest.rank_updates import Row
from probe.report.overview.records import Records
from probe.storage.schema import Batch

_LAYER_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")


class Sharding(NamedTuple):
    """What the same parameter of all repeated layers has in common, as text."""

    # With `*` for the layer's number.
    name_pattern: str
    placements: str
    mesh_axes: str
    global_shape: str


class Topology:
    """Collects these from each rank's batches in turn, and keeps each thing once."""

    def __init__(self) -> None:
        # By module, its class.
        self.types: dict[str, str] = {}
        # By members.
        self.groups: dict[bytes, Row] = {}
        # The names of the parameters that are sharded in each way.
        self.parameters: dict[Sharding, set[str]] = {}
        self._meshes: dict[bytes, Row] = {}
        self._placed_parameters: set[str] = set()
        # The current rank's, by their number.
        self._placements: dict[int, Row] = {}

    def next_rank(self) -> None:
        """Each rank numbers its placements in its own way."""
        self._placements = {}

    def add(self, batch: Batch, records: Records | None) -> None:
        if "modules" in batch:
            self.types |= _mapping(batch["modules"], "name", "type")
        if "groups" in batch:
            self._add_groups(batch["groups"])
        if "placements" in batch:
            self._add_placements(batch["placements"])
        if records is not None and self._placements:
            self._add_parameters(records)

    def merge(self, other: "Topology") -> None:
        """Of higher ranks."""
        self.types |= other.types
        for members, group in other.groups.items():
            self.groups.setdefault(members, group)["names"] |= group["names"]
        for key, mesh in other._meshes.items():
            self._meshes.setdefault(key, mesh)
        for sharding, names in other.parameters.items():
            if new := names - self._placed_parameters:
                self.parameters.setdefault(sharding, set()).update(new)
        self._placed_parameters |= other._placed_parameters

    def outer_meshes(self) -> list[Row]:
        """The meshes, largest first, without those that are a slice of another."""
        outer: list[tuple[set[int], Row]] = []
        for mesh in sorted(self._meshes.values(), key=lambda mesh: -len(mesh["mesh_ranks"])):
            ranks = set(mesh["mesh_ranks"])
            if not any(ranks < other_ranks and _axes(mesh) < _axes(other) for other_ranks, other in outer):
                outer.append((ranks, mesh))
        return [mesh for _, mesh in outer]

    def _add_groups(self, table: pa.Table) -> None:
        for row in table.to_pylist():
            members = np.array(row["members"]).tobytes()
            group = self.groups.setdefault(members, row | {"names": {}})
            name = row["group"].partition(" of step ")[0]
            group["names"][name] = None  # a dict keeps their order

    def _add_placements(self, table: pa.Table) -> None:
        for row in table.to_pylist():
            self._placements[row["placement"]] = row
            shape_and_ranks = np.array([*row["mesh_shape"], -1, *row["mesh_ranks"]]).tobytes()
            self._meshes.setdefault(shape_and_ranks, row)

    def _add_parameters(self, records: Records) -> None:
        parameters = records.table.filter(records.mask("parameter", "parameter"))
        placed = parameters.filter(pc.field("placement") >= 0)
        for name, number in _mapping(placed, "name", "placement").items():
            if name in self._placed_parameters or number not in self._placements:
                continue
            self._placed_parameters.add(name)
            placement = self._placements[number]
            sharding = Sharding(
                name_pattern=_LAYER_NUMBER.sub("*", name),
                placements=", ".join(placement["placements"] or ()),
                mesh_axes=", ".join(placement["mesh_axes"] or ()),
                global_shape=" x ".join(map(str, placement["global_shape"] or ())),
            )
            self.parameters.setdefault(sharding, set()).add(name)


def _mapping(table: pa.Table, key_column: str, value_column: str) -> Row:
    return dict(zip(table[key_column].to_pylist(), table[value_column].to_pylist(), strict=True))


def _axes(mesh: Row) -> set[str]:
    return set(mesh["mesh_axes"] or ())
