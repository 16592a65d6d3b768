"""A tensor in a checkpoint's files: where its shards lie, and how to read a box of it."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from probe.storage.tensors import numpy_dtype
from probe.utils.errors import ProbeError

Shape = tuple[int, ...]
Box = tuple[slice, ...]


class Extent(NamedTuple):
    """Elements in a file. `offset` counts bytes, and `strides` elements, or are None for row-major order."""

    path: Path
    offset: int
    dtype: str
    shape: Shape
    strides: Shape | None = None

    @property
    def num_bytes(self) -> int:
        """From the first element to the end of the last."""
        numel = math.prod(self.shape)
        if numel and self.strides is not None:
            numel = 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return numel * numpy_dtype(self.dtype).itemsize

    def mapped(self) -> NDArray[Any]:
        """Only the pages that are read come into memory, and they go with the array."""
        dtype = numpy_dtype(self.dtype)
        memory = np.memmap(self.path, np.uint8, "r", self.offset, self.num_bytes)
        strides = None
        if self.strides is not None:
            strides = [stride * dtype.itemsize for stride in self.strides]
        return np.ndarray(self.shape, dtype, memory, 0, strides)


class Shard(NamedTuple):
    """A box of a tensor. Finding its extent may take a read of its own."""

    start: Shape
    shape: Shape
    locate: Callable[[], Extent]


class StoredTensor(NamedTuple):
    """Its shards cover it, and don't overlap."""

    dtype: str
    shape: Shape
    shards: list[Shard]
    # The file that holds it, unless it is in several.
    source: str | None = None

    def read(self, box: Box) -> NDArray[Any]:
        values = np.empty([index.stop - index.start for index in box], numpy_dtype(self.dtype))
        for shard in self.shards:
            into = []
            out_of = []
            for index, start, size in zip(box, shard.start, shard.shape, strict=True):
                first = max(index.start, start)
                stop = min(index.stop, start + size)
                into.append(slice(first - index.start, stop - index.start))
                out_of.append(slice(first - start, stop - start))
            if all(index.start < index.stop for index in into):
                extent = shard.locate()
                with reading(extent.path):
                    values[tuple(into)] = extent.mapped().reshape(shard.shape)[tuple(out_of)]
        return values


class MeshPlace(NamedTuple):
    """Where a rank's shard of a DTensor lies in the whole."""

    full_shape: Shape
    # For each dim, a key that sorts the shards along it.
    order: tuple[Shape, ...]


class Part(NamedTuple):
    """What one file holds under one name. Some files say where that lies in a whole."""

    extent: Extent
    place: MeshPlace | Shape | None = None


# By name, a file's parts, and for a tensor that can't be read, why.
Parts = dict[str, Part | str]


def shard_at(start: Shape, extent: Extent) -> Shard:
    return Shard(start, extent.shape, lambda: extent)


def concatenate(tensors: Sequence[StoredTensor], dim: int) -> StoredTensor:
    shards = []
    size = 0
    for tensor in tensors:
        for shard in tensor.shards:
            shards.append(shard._replace(start=_with(shard.start, dim, shard.start[dim] + size)))
        size += tensor.shape[dim]
    return StoredTensor(tensors[0].dtype, _with(tensors[0].shape, dim, size), shards)


def _with(shape: Shape, dim: int, size: int) -> Shape:
    return (*shape[:dim], size, *shape[dim + 1 :])


def from_shards(name: str, dtype: str, shape: Shape, shards: list[Shard]) -> StoredTensor:
    """Of replicas of a shard, the first counts. Raises ValueError unless they make up the whole."""
    by_start: dict[Shape, Shard] = {}
    for shard in shards:
        if any(start + size > full for start, size, full in zip(shard.start, shard.shape, shape, strict=True)):
            raise ValueError(f"a shard of {name} lies outside it")
        if math.prod(shard.shape):
            by_start.setdefault(shard.start, shard)
    numel = sum(math.prod(shard.shape) for shard in by_start.values())
    if numel != math.prod(shape):
        raise ValueError(f"the shards of {name} hold {numel:,} of its {math.prod(shape):,} elements")
    return StoredTensor(dtype, shape, list(by_start.values()))


def as_shape(values: Any) -> Shape:
    if not all(type(value) is int and value >= 0 for value in values):
        raise ValueError(f"{values!r:.80} is no shape")
    return tuple(values)


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except ProbeError:
        raise
    except Exception as error:  # a stranger's file can raise anything
        problem = str(error)[:200] or type(error).__name__
        raise ProbeError(f"{path} can't be read: {problem}. Give a whole checkpoint, with all its files.") from None
