"""Where a MindSpore tensor's slice sits in the whole: by its own `Layout`, or by what a parallel graph has decided."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from mindspore import communication

from probe.worker_hooks.capture.placements import Mesh, Placement, Placements


class Sharding(NamedTuple):
    device_matrix: tuple[int, ...]
    # For each dim, the axes that split it. MindSpore counts them from the last.
    tensor_map: tuple[tuple[int, ...], ...]
    axes: tuple[str, ...] | None = None
    ranks: tuple[int, ...] | None = None
    # The group among which the parallel optimizer splits dim 0 once more.
    optimizer_group: str = ""


class Layouts(Placements):
    def __init__(self, journal_row: Callable[..., int]) -> None:
        super().__init__(journal_row)
        self._by_name: dict[str, Sharding] = {}
        self._noted: object = None

    def note(self, layouts: Mapping[str, Sequence[Any]] | None) -> None:
        """A cell's `parameter_layout_dict`, after a run of its graph."""
        if layouts and layouts is not self._noted:
            self._noted = layouts
            for name, (matrix, tensor_map, _, _, is_uniform, group, *_) in layouts.items():
                if is_uniform and tensor_map:
                    self._by_name[name] = Sharding(tuple(matrix), _axes_by_dim(tensor_map), optimizer_group=group)

    def of(self, tensor: Any, shape: tuple[int, ...]) -> Placement | None:
        sharding = self._by_name.get(getattr(tensor, "name", "")) if self._by_name else None
        if (info := getattr(tensor, "_dist_tensor_info", None)) is not None:
            own = info.layout.to_dict()
            names, ranks = tuple(own["alias_name"]), tuple(own["rank_list"])
            is_plain = not own["interleaved_parallel"]
            sharding = Sharding(tuple(own["device_matrix"]), _axes_by_dim(own["tensor_map"]), names, ranks)
            sharding = sharding if is_plain else None
        if sharding is None or len(sharding.tensor_map) != len(shape) or not communication.GlobalComm.INITED:
            return None
        return self._known.get((sharding, shape)) or self._place(sharding, shape)

    def _place(self, sharding: Sharding, shape: tuple[int, ...]) -> Placement | None:
        matrix, rank, size = sharding.device_matrix, communication.get_rank(), math.prod(sharding.device_matrix)
        # Each stage of a pipeline has a matrix of its own.
        ranks = list(sharding.ranks or range(rank // size * size, (rank // size + 1) * size))
        if rank not in ranks:
            return None
        coordinate = np.unravel_index(ranks.index(rank), matrix)
        kinds, counts, indices = ["Replicate"] * len(matrix), [1] * len(shape), [0] * len(shape)
        for dim, axes in enumerate(sharding.tensor_map):
            for axis in (len(matrix) - 1 - each for each in axes):
                kinds[axis] = f"Shard({dim})"
                counts[dim], indices[dim] = (
                    counts[dim] * matrix[axis],
                    indices[dim] * matrix[axis] + int(coordinate[axis]),
                )
        if group := sharding.optimizer_group:
            count = communication.get_group_size(group)
            if count * math.prod(counts) != size:  # a mesh can't say that only some of the replicas share it out
                return None
            kinds = ["Shard(0)" if kind == "Replicate" else kind for kind in kinds]
            counts[0], indices[0] = counts[0] * count, indices[0] * count + communication.get_rank(group)
        whole = [length * count for length, count in zip(shape, counts, strict=True)]
        spans = [[(length * index, length)] for length, index in zip(shape, indices, strict=True)]
        mesh = Mesh(list(matrix), list(sharding.axes) if sharding.axes else None, ranks)
        return self._add((sharding, shape), mesh, kinds, whole, spans)


def _axes_by_dim(tensor_map: Sequence[Any]) -> tuple[tuple[int, ...], ...]:
    nested = (each if isinstance(each, list | tuple) else [each] for each in tensor_map)
    return tuple(tuple(axis for axis in axes if axis >= 0) for axes in nested)
