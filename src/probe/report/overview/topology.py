"""A world's modules, groups and meshes, and how its parameters are placed."""

import re

import numpy as np
import pyarrow.compute as pc

from probe.analysis.ingest.rank_updates import Row
from probe.report.overview.metrics import Records
from probe.storage.schema import Batch

_LAYER_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")


class Topology:
    def __init__(self) -> None:
        # By module, its class.
        self.types: dict[str, str] = {}
        self.groups: dict[bytes, Row] = {}
        self._meshes: dict[bytes, Row] = {}
        # By name with the layer's number left out, placements, mesh axes and whole shape: the parameters.
        self.parameters: dict[tuple[str, str, str, str], set[str]] = {}
        self._placements: dict[int, Row] = {}
        self._placed: set[str] = set()

    def next_rank(self) -> None:
        self._placements = {}

    def add(self, batch: Batch, records: Records | None) -> None:
        if "modules" in batch:
            self.types |= zip(*(batch["modules"][each].to_pylist() for each in ("name", "type")), strict=True)
        for row in batch["groups"].to_pylist() if "groups" in batch else ():
            group = self.groups.setdefault(np.array(row["members"]).tobytes(), row | {"names": {}})
            group["names"][row["group"].partition(" of step ")[0]] = None
        for row in batch["placements"].to_pylist() if "placements" in batch else ():
            self._placements[row["placement"]] = row
            self._meshes.setdefault(np.array([*row["mesh_shape"], -1, *row["mesh_ranks"]]).tobytes(), row)
        if records is not None and self._placements:
            rows = records.table.filter(records.having("parameter", "parameter")).filter(pc.field("placement") >= 0)
            for name, number in dict(
                zip(*(rows[each].to_pylist() for each in ("name", "placement")), strict=True)
            ).items():
                if name not in self._placed and (placement := self._placements.get(number)):
                    self._placed.add(name)
                    kinds, axes = (", ".join(placement[each] or ()) for each in ("placements", "mesh_axes"))
                    shape = " x ".join(map(str, placement["global_shape"] or ()))
                    self.parameters.setdefault((_LAYER_NUMBER.sub("*", name), kinds, axes, shape), set()).add(name)

    def outer_meshes(self) -> list[Row]:
        """Without those that are a slice of another."""
        found: list[tuple[set[int], Row]] = []
        for mesh in sorted(self._meshes.values(), key=lambda mesh: -len(mesh["mesh_ranks"])):
            ranks, axes = set(mesh["mesh_ranks"]), set(mesh["mesh_axes"] or ())
            if not any(ranks < others and axes < set(outer["mesh_axes"] or ()) for others, outer in found):
                found.append((ranks, mesh))
        return [mesh for _, mesh in found]
