"""Finds a checkpoint's files, and joins the shards whose places they state."""

import itertools
import json
import os
import re
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from probe.interop.checkpoints import distributed, safetensors_files, torch_files
from probe.interop.checkpoints.stored_tensor import (
    MeshPlace,
    Part,
    Parts,
    Shape,
    StoredTensor,
    from_shards,
    reading,
    shard_at,
)
from probe.storage import layout
from probe.utils import paths
from probe.utils.errors import ProbeError

_TORCH_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt")
# Of a folder's files, those of the first group that has any are read. A trainer keeps other state beside its model.
_FILE_GROUPS = (
    ("*.safetensors",),
    ("pytorch_model*.bin",),
    ("mp_rank_*/model_*.pt",),
    tuple(f"*{suffix}" for suffix in _TORCH_SUFFIXES),
)
# Megatron's folder for a tensor-parallel rank of a pipeline stage.
_STAGE = re.compile(r"mp_rank_\d+_(\d+)")
_LAYER = re.compile(r"(?<=\.layers\.)\d+(?=\.)")


class Checkpoint(NamedTuple):
    """Its tensors by name, in the order of its files."""

    path: Path
    # A name has several where files hold it without saying how they belong together: as shards, or as replicas.
    tensors: dict[str, list[StoredTensor]]
    # For those that can't be read, why.
    unreadable: dict[str, str]


def is_checkpoint(given: Any) -> bool:
    """By the names of its files alone."""
    if not isinstance(given, str | os.PathLike) or "://" in str(given):
        return False
    path = paths.expanded(given)
    if not os.path.isdir(path):
        return path.suffix in (".safetensors", *_TORCH_SUFFIXES)
    if os.path.exists(path / layout.MANIFEST) or any(path.glob("step*/*/dump.json")) or any(path.glob("dump.json")):
        return False
    return os.path.isfile(path / distributed.METADATA) or bool(_files_in(path))


def open(given: str | os.PathLike[str]) -> Checkpoint:
    """It reads no tensor. Raises ProbeError."""
    path = paths.expanded(given)
    checkpoint = Checkpoint(path, {}, {})
    with reading(path):
        if (path / distributed.METADATA).is_file():
            for name, tensor in distributed.list_tensors(path).items():
                if isinstance(tensor, str):
                    checkpoint.unreadable[name] = tensor
                else:
                    checkpoint.tensors[name] = [tensor]
        else:
            _add_files(checkpoint)
    if not checkpoint.tensors and not checkpoint.unreadable:
        raise ProbeError(f"{path} holds no tensor. Give a checkpoint that does.")
    return checkpoint


def _files_in(folder: Path) -> list[Path]:
    """In the order of their ranks, so that 10 comes after 9."""
    for patterns in _FILE_GROUPS:
        files = [file for pattern in patterns for file in folder.glob(pattern) if file.is_file()]
        if files:
            return sorted(files, key=lambda file: re.sub(r"\d+", lambda number: number[0].zfill(20), str(file)))
    return []


def _add_files(checkpoint: Checkpoint) -> None:
    path = checkpoint.path
    if path.is_dir():
        _check_index(path)
    elif not path.is_file():
        raise ValueError("there is no such file")
    by_file = {file: _list_parts(file) for file in (_files_in(path) if path.is_dir() else [path])}
    _renumber_stages(by_file)
    by_name: dict[str, list[Part]] = defaultdict(list)
    for parts in by_file.values():
        for name, part in parts.items():
            if isinstance(part, str):
                checkpoint.unreadable[name] = part
            else:
                by_name[name].append(part)
    for name, own_parts in by_name.items():
        if name not in checkpoint.unreadable:
            checkpoint.tensors[name] = _joined(name, own_parts, path)


def _list_parts(file: Path) -> Parts:
    with reading(file):
        if file.suffix == ".safetensors":
            return safetensors_files.list_parts(file)
        return torch_files.list_parts(file)


def _check_index(folder: Path) -> None:
    """A file that is missing would otherwise pass for tensors that only the other checkpoint has."""
    suffix = _files_in(folder)[0].suffix
    for index in folder.glob(f"*{suffix}.index.json"):
        for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values())):
            if not (folder / name).is_file():
                raise ValueError(f"{index.name} lists {name}, which is missing")


def _renumber_stages(by_file: dict[Path, Parts]) -> None:
    """Each of Megatron's pipeline stages numbers its layers from 0."""
    stages: dict[int, list[Path]] = defaultdict(list)
    for file in by_file:
        if match := _STAGE.fullmatch(file.parent.name):
            stages[int(match[1])].append(file)
    num_before = 0
    for _, files in sorted(stages.items()):
        numbers = [int(match[0]) for name in by_file[files[0]] if (match := _LAYER.search(name))]
        offset = num_before - min(numbers, default=0)
        for file in files:
            by_file[file] = {_shifted(name, offset): part for name, part in by_file[file].items()}
        num_before += len(set(numbers))


def _shifted(name: str, offset: int) -> str:
    return _LAYER.sub(lambda number: str(int(number[0]) + offset), name, count=1)


def _joined(name: str, parts: list[Part], root: Path) -> list[StoredTensor]:
    first = parts[0]
    if first.place is None:
        return [_whole(part, root) for part in parts]
    if isinstance(first.place, MeshPlace):
        starts = _starts_on_mesh(parts)
        shape = first.place.full_shape
    else:
        starts = [part.place for part in parts]  # type: ignore[misc]
        shape = _bounds(starts, parts)
    shards = [shard_at(start, part.extent) for start, part in zip(starts, parts, strict=True)]
    return [from_shards(name, first.extent.dtype, shape, shards)]


def _whole(part: Part, root: Path) -> StoredTensor:
    extent = part.extent
    source = str(extent.path.relative_to(root)) if root.is_dir() else None
    return StoredTensor(extent.dtype, extent.shape, [shard_at((0,) * len(extent.shape), extent)], source)


def _bounds(starts: list[Shape], parts: list[Part]) -> Shape:
    stops = []
    for start, part in zip(starts, parts, strict=True):
        stops.append([first + size for first, size in zip(start, part.extent.shape, strict=True)])
    return tuple(map(max, zip(*stops, strict=True)))


def _starts_on_mesh(parts: list[Part]) -> list[Shape]:
    """Along each dim, a shard starts where those before it end."""
    orders = [part.place.order for part in parts]  # type: ignore[union-attr]
    starts_by_dim = []
    for dim in range(len(orders[0])):
        sizes = {order[dim]: part.extent.shape[dim] for order, part in zip(orders, parts, strict=True)}
        keys = sorted(sizes)
        ends = itertools.accumulate(sizes[key] for key in keys)
        starts_by_dim.append({key: end - sizes[key] for key, end in zip(keys, ends, strict=True)})
    return [tuple(starts[key] for starts, key in zip(starts_by_dim, order, strict=True)) for order in orders]
