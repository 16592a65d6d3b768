"""Lists the tensors in a file of `torch.save`, whatever objects they lie in."""

import io
import struct
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from probe.interop.checkpoints import inert_pickle
from probe.interop.checkpoints.inert_pickle import Inert
from probe.interop.checkpoints.stored_tensor import Extent, MeshPlace, Part, Parts, as_shape
from probe.interop.torch_dtypes import DTYPES, STORAGES

MAX_PICKLE_BYTES = 1 << 30
MAX_DEPTH = 64
_PLAIN = ("_rebuild_tensor_v2", "_rebuild_tensor_v3")
_PARAMETERS = ("_rebuild_parameter", "_rebuild_parameter_with_state")
# In a module that was saved whole, these hold what its `state_dict` would.
_MEMBERS = ("_parameters", "_buffers", "_modules")
# The fixed part of a member's local header, which ends in the lengths of its name and of its padding.
_LOCAL_HEADER = struct.Struct("<26xHH")


class _Unreadable(Exception):
    """Of one tensor. The message says why."""


class _Window(io.RawIOBase):
    """Some bytes of a file, as a file."""

    def __init__(self, file: BinaryIO, start: int, size: int) -> None:
        self._file = file
        self._start = start
        self._size = size
        file.seek(start)

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        position = (0, self.tell(), self._size)[whence] + offset
        if position < 0:
            raise OSError("it is cut short")
        return self._file.seek(self._start + position) - self._start

    def tell(self) -> int:
        return self._file.tell() - self._start

    def read(self, size: int = -1, /) -> bytes:
        num_left = max(0, self._size - self.tell())
        return self._file.read(num_left if size < 0 else min(size, num_left))


def list_parts(path: Path, start: int = 0, size: int | None = None) -> Parts:
    """By the keys that lead to each, joined with dots. The archive may be only `size` bytes from `start`."""
    with path.open("rb") as file:
        window = _Window(file, start, path.stat().st_size if size is None else size)
        if window.read(2) != b"PK":
            raise ValueError("it is not in the zip format that torch.save writes since torch 1.6")
        archive = _Archive(path, start, window)
        parts: Parts = {}
        for name, tensor in _tensors_in(archive.content, (), set()):
            try:
                parts[name] = archive.part(tensor)
            except _Unreadable as reason:
                parts[name] = str(reason)
        return parts


def _tensors_in(value: Any, keys: tuple[str, ...], seen: set[int]) -> Iterator[tuple[str, Inert]]:
    if isinstance(value, Inert) and _is_tensor(value):
        yield ".".join(keys), value
    elif isinstance(value, Inert | dict | list | tuple) and id(value) not in seen and len(keys) < MAX_DEPTH:
        seen.add(id(value))
        for key, item in _items(value):
            inner = keys if key in _MEMBERS else (*keys, str(key))
            yield from _tensors_in(item, inner, seen)


def _is_tensor(value: Inert) -> bool:
    is_rebuilt = value.name.startswith(("torch.", "torch_npu.")) and value.short_name.startswith("_rebuild")
    return is_rebuilt or value.short_name == "ShardedTensor"


def _items(value: Inert | dict[Any, Any] | list[Any] | tuple[Any, ...]) -> list[tuple[Any, Any]]:
    if isinstance(value, Inert):
        return [*value.fields.items(), *value.items.items(), *enumerate(value.args)]
    if isinstance(value, dict):
        # A key may be an object, such as a parameter, whose text would be its address.
        keys = [key if isinstance(key, str | int) else index for index, key in enumerate(value)]
        return list(zip(keys, value.values(), strict=True))
    return list(enumerate(value))


class _Archive:
    """The zip archive of one call of `torch.save`."""

    def __init__(self, path: Path, start: int, window: Any) -> None:
        self._path = path
        self._start = start
        self._window = window
        with zipfile.ZipFile(window) as archive:
            self._members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
            if "data.pkl" not in self._members or "constants.pkl" in self._members:
                raise ValueError("torch.save has not written it")
            if self._members["data.pkl"].file_size > MAX_PICKLE_BYTES:
                raise ValueError(f"besides its tensors it holds over {MAX_PICKLE_BYTES >> 30} GiB")
            if "byteorder" in self._members and archive.open(self._members["byteorder"]).read(3) == b"big":
                raise ValueError("a big-endian machine has written it")
            self.content = inert_pickle.load(archive.read(self._members["data.pkl"]))

    def part(self, tensor: Inert) -> Part:
        if tensor.short_name in _PLAIN:
            return Part(self._extent(tensor.args))
        if tensor.short_name in _PARAMETERS:
            return self.part(tensor.args[0])
        if tensor.short_name != "_rebuild_from_type_v2":
            raise _Unreadable(f"it is a {tensor.short_name.removeprefix('_rebuild_').replace('_', ' ')}")
        rebuild, subclass, args, tensor.state = tensor.args
        if subclass.name.endswith(".DTensor"):
            local = self.part(tensor.fields["_local_tensor"])
            return Part(local.extent, _mesh_place(as_shape(args[2]), tensor.fields["_spec"]))
        if rebuild.name.rpartition(".")[2] not in _PLAIN:
            raise _Unreadable(f"it is a {subclass.name}")
        return Part(self._extent(args))

    def _extent(self, args: tuple[Any, ...]) -> Extent:
        (_, storage_type, key, *_), offset, shape, strides, _, _, *rest = args
        dtype = STORAGES.get(storage_type.name.rpartition(".")[2].removesuffix("Storage"))
        if dtype is None:  # an untyped storage
            dtype = rest.pop(0).name.rpartition(".")[2]
        if dtype not in DTYPES:
            raise _Unreadable(f"its dtype is {dtype}")
        if rest and rest[0] and (rest[0].get("conj") or rest[0].get("neg")):
            raise _Unreadable("it is a conjugate or negative view")
        member = self._members[f"data/{key}"]
        if member.compress_type != zipfile.ZIP_STORED:
            raise ValueError("it is compressed, as torch never does")
        self._window.seek(member.header_offset)
        lengths = _LOCAL_HEADER.unpack(self._window.read(_LOCAL_HEADER.size))
        storage_start = self._start + member.header_offset + _LOCAL_HEADER.size + sum(lengths)

        num_skipped = Extent(self._path, 0, dtype, as_shape([offset])).num_bytes
        extent = Extent(self._path, storage_start + num_skipped, dtype, as_shape(shape), as_shape(strides))
        if extent.num_bytes and num_skipped + extent.num_bytes > member.file_size:
            raise _Unreadable("its storage was freed before it was saved")
        return extent


def _mesh_place(full_shape: tuple[int, ...], spec: Inert) -> MeshPlace:
    coordinate = spec.fields["mesh"].fields["_coordinate_on_dim"]
    if coordinate is None:
        raise _Unreadable("it is a DTensor of other ranks")
    outer: list[list[int]] = [[] for _ in full_shape]
    # FSDP's strided shard cuts what tensor parallelism has cut first.
    inner: list[list[int]] = [[] for _ in full_shape]
    for placement, index in zip(spec.fields["placements"], coordinate, strict=True):
        if placement.short_name == "Shard":
            outer[placement.fields["dim"]].append(index)
        elif placement.short_name == "_StridedShard":
            inner[placement.fields["dim"]].append(index)
        elif placement.short_name != "Replicate":
            raise _Unreadable(f"it is a DTensor with the placement {placement.short_name}")
    if any(strided and not plain for plain, strided in zip(outer, inner, strict=True)):
        raise _Unreadable("it is a DTensor with interleaved shards")
    return MeshPlace(full_shape, tuple((*plain, *strided) for plain, strided in zip(outer, inner, strict=True)))
