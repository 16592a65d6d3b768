"""Where a MindSpore tensor's slice sits in the whole: by its own `Layout`, or by what a parallel graph has decided."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from mindspore import communication

from probe.worker_hooks.capture.placements import Mesh, Placement, Placements


class Sharding(NamedTuple):
    """How a tensor is split over a matrix of devices, in MindSpore's terms."""

    device_matrix: tuple[int, ...]
    # For each dim, the axes that split it. MindSpore counts them from the last.
    tensor_map: tuple[tuple[int, ...], ...]
    axes: tuple[str, ...] | None = None
    ranks: tuple[int, ...] | None = None
    # The group among which the parallel optimizer splits dim 0 once more.
    optimizer_group: str = ""


class Layouts(Placements):
    """Translates MindSpore's layouts into placements, which say what torch's `DTensor` would."""

    def __init__(self, journal_row: Callable[..., int]) -> None:
        super().__init__(journal_row)
        self._by_name: dict[str, Sharding] = {}
        self._last_layouts: object = None

    def note(self, layouts: Mapping[str, Sequence[Any]] | None) -> None:
        """Remember a cell's `parameter_layout_dict`, after a run of its graph."""
        if not layouts or layouts is self._last_layouts:
            return
        self._last_layouts = layouts
        for name, (matrix, tensor_map, _, _, is_uniform, group, *_) in layouts.items():
            if is_uniform and tensor_map:
                self._by_name[name] = Sharding(tuple(matrix), _axes_by_dim(tensor_map), optimizer_group=group)

    def of(self, tensor: Any, shape: tuple[int, ...]) -> Placement | None:
        """The placement of a tensor, or None if it is not known to be a shard."""
        sharding = None
        info = getattr(tensor, "_dist_tensor_info", None)
        if info is not None:
            sharding = _sharding_of(info.layout.to_dict())
        elif self._by_name:
            sharding = self._by_name.get(getattr(tensor, "name", ""))
        if sharding is None or len(sharding.tensor_map) != len(shape) or not communication.GlobalComm.INITED:
            return None
        return self._known.get((sharding, shape)) or self._place(sharding, shape)

    def _place(self, sharding: Sharding, shape: tuple[int, ...]) -> Placement | None:
        matrix = sharding.device_matrix
        num_devices = math.prod(matrix)
        rank = communication.get_rank()
        # Each stage of a pipeline has a matrix of its own.
        first_rank = rank // num_devices * num_devices
        ranks = list(sharding.ranks or range(first_rank, first_rank + num_devices))
        if rank not in ranks:
            return None

        coordinate = np.unravel_index(ranks.index(rank), matrix)
        kinds = ["Replicate"] * len(matrix)
        # For each dim: into how many shards it is split, and which of them this rank has.
        counts = [1] * len(shape)
        indices = [0] * len(shape)
        for dim, axes in enumerate(sharding.tensor_map):
            for axis_from_last in axes:
                axis = len(matrix) - 1 - axis_from_last
                kinds[axis] = f"Shard({dim})"
                counts[dim] *= matrix[axis]
                indices[dim] = indices[dim] * matrix[axis] + int(coordinate[axis])

        group = sharding.optimizer_group
        if group:
            group_size = communication.get_group_size(group)
            if group_size * math.prod(counts) != num_devices:
                return None  # a mesh can't say that it is split among only some of the replicas
            kinds = ["Shard(0)" if kind == "Replicate" else kind for kind in kinds]
            counts[0] *= group_size
            indices[0] = indices[0] * group_size + communication.get_rank(group)

        global_shape = [length * count for length, count in zip(shape, counts, strict=True)]
        spans = [[(length * index, length)] for length, index in zip(shape, indices, strict=True)]
        axis_names = list(sharding.axes) if sharding.axes else None
        return self._add((sharding, shape), Mesh(list(matrix), axis_names, ranks), kinds, global_shape, spans)


def _sharding_of(layout: Mapping[str, Any]) -> Sharding | None:
    """From `Layout.to_dict()`. An interleaved layout has none."""
    if layout["interleaved_parallel"]:
        return None
    return Sharding(
        device_matrix=tuple(layout["device_matrix"]),
        tensor_map=_axes_by_dim(layout["tensor_map"]),
        axes=tuple(layout["alias_name"]),
        ranks=tuple(layout["rank_list"]),
    )


def _axes_by_dim(tensor_map: Sequence[Any]) -> tuple[tuple[int, ...], ...]:
    """MindSpore gives one axis or several for each dim, and -1 for none."""
    by_dim = []
    for entry in tensor_map:
        axes = entry if isinstance(entry, list | tuple) else [entry]
        by_dim.append(tuple(axis for axis in axes if axis >= 0))
    return tuple(by_dim)
