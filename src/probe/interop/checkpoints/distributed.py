"""Lists the tensors of a checkpoint of torch.distributed.checkpoint. Each shard is an archive of `torch.save`."""

import functools
from collections import defaultdict
from pathlib import Path
from typing import Any

from probe.interop.checkpoints import inert_pickle, torch_files
from probe.interop.checkpoints.stored_tensor import Extent, Shard, StoredTensor, as_shape, from_shards, reading
from probe.interop.torch_dtypes import DTYPES

METADATA = ".metadata"
# A shard is mostly read in several boxes, one after another.
_MAX_LOCATED = 4096


def list_tensors(folder: Path) -> dict[str, StoredTensor | str]:
    """By name. For one that can't be read, why."""
    if (folder / METADATA).stat().st_size > torch_files.MAX_PICKLE_BYTES:
        raise ValueError(f"its {METADATA} has over {torch_files.MAX_PICKLE_BYTES >> 30} GiB")
    metadata = inert_pickle.load((folder / METADATA).read_bytes()).fields
    # By name and by a shard's start, where that is stored.
    places: dict[str, dict[Any, Any]] = defaultdict(dict)
    for index, place in metadata["storage_data"].items():
        if index.fields.get("offset") is not None:
            places[index.fields["fqn"]][_size(index.fields["offset"])] = place.fields
    locate = functools.lru_cache(_MAX_LOCATED)(_locate)

    tensors: dict[str, StoredTensor | str] = {}
    for name, entry in metadata["state_dict_metadata"].items():
        if entry.short_name != "TensorStorageMetadata":
            continue
        dtype = entry.fields["properties"].state[0].name.removeprefix("torch.")
        if dtype not in DTYPES:
            tensors[name] = f"its dtype is {dtype}"
            continue
        shards = []
        for chunk in entry.fields["chunks"]:
            start = _size(chunk.fields["offsets"])
            shape = _size(chunk.fields["sizes"])
            if 0 not in shape:
                shards.append(Shard(start, shape, functools.partial(locate, *_archive(folder, places[name][start]))))
        tensors[name] = from_shards(name, dtype, _size(entry.fields["size"]), shards)
    return tensors


def _size(size: Any) -> tuple[int, ...]:
    return as_shape(size.args[0] if isinstance(size, inert_pickle.Inert) else size)


def _archive(folder: Path, place: dict[str, Any]) -> tuple[Path, int, int]:
    if place.get("transform_descriptors"):
        raise ValueError(f"it is written through {place['transform_descriptors'][0]}, which probe can't undo")
    path = Path(place["relative_path"])
    if path.is_absolute() or ".." in path.parts:
        raise ValueError(f"it names {path}, which is outside it")
    return folder / path, place["offset"], place["length"]


def _locate(path: Path, start: int, size: int) -> Extent:
    with reading(path):
        if not path.is_file():
            raise ValueError("it is missing")
        part = torch_files.list_parts(path, start, size)[""]
        if isinstance(part, str):
            raise ValueError(part)
        return part.extent
