"""Finds each parameter's values under DeepSpeed's ZeRO-3, where the parameter itself is empty between its uses.

A rank keeps its range of a parameter in `ds_tensor`, and its optimizer updates those of many parameters as one tensor.
"""

import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch.distributed as dist

from probe.storage.schema import MASTER_SUFFIX
from probe.worker_hooks.calls import Site
from probe.worker_hooks.capture.module_registry import ModuleRegistry
from probe.worker_hooks.capture.parameters import Parameter
from probe.worker_hooks.capture.placements import FlatRange
from probe.worker_hooks.policy import SiteSelector
from probe.worker_hooks.torch import compat
from probe.worker_hooks.torch.flat_shards import FlatShard

_GRADIENTS = "_DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition"
# By process group. All ranges of a group share one tuple.
_members: weakref.WeakKeyDictionary[Any, tuple[int, ...]] = weakref.WeakKeyDictionary()


def is_partitioned(parameter: Any) -> bool:
    return getattr(parameter, "__dict__", {}).get("ds_tensor") is not None


def range_of(parameter: Any) -> FlatRange:
    """The elements of a partitioned parameter that this rank holds. The last ranks may hold fewer, or none."""
    group: Any = parameter.ds_process_group or dist.group.WORLD
    if group not in _members:
        _members[group] = tuple(compat.group_members(group))
    padded_numel = parameter.ds_tensor.ds_numel
    start = min(group.rank() * padded_numel, parameter.ds_numel)
    numel = min(padded_numel, parameter.ds_numel - start)
    return FlatRange(start, numel, tuple(parameter.ds_shape), _members[group])


def shard_of(parameter: Any) -> FlatShard | None:
    """This rank's part of a partitioned parameter. None while that is on NVMe, or quantized. It gathers nothing."""
    partition = parameter.ds_tensor
    if partition.status.name != "AVAILABLE" or partition.dtype != parameter.dtype:
        return None
    with compat.unobserved():
        return _shard(partition.detach(), 0, range_of(parameter))


def at_rest(parameters: Iterable[Parameter]) -> Iterator[Parameter]:
    """With this rank's shard in the place of each partitioned parameter."""
    for site, parameter in parameters:
        if not is_partitioned(parameter):
            yield site, parameter
        elif (shard := shard_of(parameter)) is not None:
            yield site, shard


def _shard(flat: Any, offset: int, held: FlatRange) -> FlatShard:
    return FlatShard(flat[offset : offset + held.numel], held)


class _Master(NamedTuple):
    """One parameter's part of a tensor that the optimizer updates."""

    site: Site
    offset: int
    range: FlatRange


class Partitions:
    """Cuts the flat tensors of ZeRO-3's optimizers into those of each parameter, which are named `*.main_param`."""

    def __init__(self, registry: ModuleRegistry, sites: SiteSelector) -> None:
        self._registry = registry
        self._sites = sites
        # By ZeRO optimizer, and by the index of the flat tensor.
        self._masters: weakref.WeakKeyDictionary[Any, dict[int, list[_Master]]] = weakref.WeakKeyDictionary()

    def add(self, zero_optimizer: Any) -> None:
        """Any but that of stage 3 is ignored."""
        if hasattr(zero_optimizer, "fp32_partitioned_groups_flat"):
            self._masters.setdefault(zero_optimizer, {})

    def split(self, site: Site, parameter: Any, tensor: Any) -> list[Parameter]:
        """`tensor` is an optimizer's parameter, or its gradient or state. What is no flat partition stays whole."""
        masters = self._masters_in(parameter) if self._masters else None
        if not masters or tensor.shape != parameter.shape:
            return [(site, tensor)]
        with compat.unobserved():
            flat = tensor.detach()
            return [(master.site, _shard(flat, master.offset, master.range)) for master in masters]

    def reduced_gradients(self, zero_optimizer: Any) -> list[Parameter]:
        """Those of the last backward passes. They stay in their buffers when an update is skipped."""
        gradients = getattr(zero_optimizer, _GRADIENTS, None)
        if not gradients or zero_optimizer not in self._masters:
            return []
        shards = []
        with compat.unobserved():
            for index, parameters in enumerate(zero_optimizer.fp16_groups):
                for master, parameter in zip(self._masters_at(zero_optimizer, index), parameters, strict=False):
                    shards.append((master.site, _shard(gradients[parameter.ds_id], 0, master.range)))
        return shards

    def _masters_in(self, parameter: Any) -> list[_Master] | None:
        if not hasattr(parameter, "ds_id"):
            return None
        for zero_optimizer in list(self._masters):
            for index, flat in enumerate(zero_optimizer.fp32_partitioned_groups_flat):
                if flat is parameter:
                    return self._masters_at(zero_optimizer, index)
        return None

    def _masters_at(self, zero_optimizer: Any, index: int) -> list[_Master]:
        known = self._masters[zero_optimizer]
        if index not in known:
            known[index] = self._lay_out(zero_optimizer.fp16_groups[index])
        return known[index]

    def _lay_out(self, parameters: list[Any]) -> list[_Master]:
        """Empty if one of the parameters belongs to no model that has run."""
        sites = {id(parameter): site for site, parameter in self._registry.parameters(*self._registry.models)}
        masters = []
        offset = 0
        for parameter in parameters:
            site = sites.get(id(parameter))
            if site is None:
                return []
            master_site = self._sites.get("parameter", site.name + MASTER_SUFFIX, site.module)
            masters.append(_Master(master_site, offset, range_of(parameter)))
            offset += parameter.ds_tensor.ds_numel
        return masters
