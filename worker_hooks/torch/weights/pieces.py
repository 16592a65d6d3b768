"""Finds the part of each of a model's parameters that this process holds, however the model is sharded."""

import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import nn

from probe.worker_hooks.framework import Split
from probe.worker_hooks.torch import zero3
from probe.worker_hooks.torch.reader import is_dtensor

_INNER_WRAPPERS = ("_fsdp_wrapped_module.", "_orig_mod.", "_checkpoint_wrapped_module.")

# How the option `shards` declares a parameter to be split, by its name.
DeclaredSplit = Callable[[str], Split | None]


class Piece(NamedTuple):
    """A tensor, and what `entries.Tensor` says of it."""

    name: str
    tensor: Any
    shape: tuple[int, ...]
    is_trainable: bool
    shard: str = ""
    has_positions: bool = True
    split: Split | None = None
    # Another rank is known to hold the same values, and comes first.
    is_replica: bool = False


def pieces_of(model: nn.Module, declared: DeclaredSplit) -> list[Piece]:
    """A tied parameter comes once, under its first name."""
    pieces: list[Piece] = []
    seen: set[int] = set()
    for path, module in model.named_modules():
        prefix = f"{path}." if path else ""
        flat = getattr(vars(module).get("_handle"), "flat_param", None)
        if flat is not None and id(flat) not in seen:
            seen.update(map(id, (flat, *(flat._params or ()))))
            pieces += _of_flat_parameter(prefix, flat)
        for key, parameter in list(module._parameters.items()):
            if parameter is not None and id(parameter) not in seen and not nn.parameter.is_lazy(parameter):
                seen.add(id(parameter))
                pieces.append(_of_parameter(_plain_name(prefix + key), parameter, declared))
    state = sys.modules.get("megatron.core.parallel_state")
    if state is not None and state.model_parallel_is_initialized() and any(map(_is_megatrons, model.modules())):
        return [piece if piece.shard else _of_megatron(piece, state) for piece in pieces]
    return pieces


def _is_megatrons(module: nn.Module) -> bool:
    return type(module).__module__.startswith("megatron.")


def _plain_name(name: str) -> str:
    for wrapper in _INNER_WRAPPERS:
        name = name.replace(wrapper, "")
    while name.startswith("module."):
        name = name.removeprefix("module.")
    return name


def _of_parameter(name: str, parameter: Any, declared: DeclaredSplit) -> Piece:
    piece = Piece(name, parameter, tuple(parameter.shape), parameter.requires_grad)
    if is_dtensor(parameter):
        return _of_dtensor(piece)
    if zero3.is_partitioned(parameter):
        return _of_zero_3(piece)
    if split := declared(name):
        return _of_split(piece, split)
    return piece


def _of_dtensor(piece: Piece) -> Piece:
    coordinate = piece.tensor.device_mesh.get_coordinate() or ()
    placed = list(zip(coordinate, piece.tensor.placements, strict=False))
    shard = ",".join(str(index) for index, placement in placed if not placement.is_replicate())
    is_replica = any(index for index, placement in placed if placement.is_replicate())
    return piece._replace(shard=shard, is_replica=is_replica)


def _of_flat_parameter(prefix: str, flat: Any) -> Iterator[Piece]:
    """FSDP1 shards the concatenation of a unit's parameters."""
    local = getattr(flat, "_local_shard", flat).detach()
    for name, shape, info in zip(flat._fqns, flat._shapes, flat._shard_param_infos, strict=True):
        if info.in_shard:
            values = local.narrow(0, info.offset_in_shard, info.numel_in_shard)
            shard = str(info.intra_param_start_idx)
            yield Piece(_plain_name(prefix + name), values, tuple(shape), flat.requires_grad, shard, False)


def _of_zero_3(piece: Piece) -> Piece:
    """A partition that can't be read leaves the parameter itself, which is empty."""
    held = zero3.range_of(piece.tensor)
    shard = zero3.shard_of(piece.tensor)
    values = piece.tensor.detach().flatten()[:0] if shard is None else shard
    return piece._replace(tensor=values, shape=held.whole_shape, shard=str(held.start))


def _of_split(piece: Piece, split: Split) -> Piece:
    shape = _times(piece.shape, split.dim, len(split.ranks))
    return piece._replace(shape=shape, shard=str(split.piece), split=split)


def _of_megatron(piece: Piece, state: Any) -> Piece:
    """Each pipeline stage and each share of the experts numbers its own from 0, so those get a prefix."""
    parameter = piece.tensor
    is_expert = not getattr(parameter, "allreduce", True)
    name = piece.name
    if is_expert:
        name = f"experts{state.get_expert_model_parallel_rank()}.{name}"
        index = state.get_expert_tensor_parallel_rank()
        size = state.get_expert_tensor_parallel_world_size()
    else:
        index = state.get_tensor_model_parallel_rank()
        size = state.get_tensor_model_parallel_world_size()
    if state.get_pipeline_model_parallel_world_size() > 1:
        name = f"stage{state.get_pipeline_model_parallel_rank()}.{name}"
        piece = piece._replace(shard="0")
    piece = piece._replace(name=name, is_replica=not is_expert and state.get_data_parallel_rank() > 0)
    if size == 1 or not getattr(parameter, "tensor_model_parallel", False):
        return piece
    shape = _times(piece.shape, parameter.partition_dim, size)
    return piece._replace(shape=shape, shard=str(index), has_positions=False)


def _times(shape: tuple[int, ...], dim: int, factor: int) -> tuple[int, ...]:
    whole = list(shape)
    whole[dim] *= factor
    return tuple(whole)
