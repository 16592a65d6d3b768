"""Reads a dump's `.pt` and `.npy` files with no framework. A pickle may describe one tensor, and nothing else."""

import io
import pickle
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from probe.interop.torch_dtypes import STORAGES
from probe.storage.tensors import MAX_FILE_BYTES, numpy_dtype

MAX_PICKLE_BYTES = 1 << 20


def load(path: Path, dtype: str) -> NDArray[Any]:
    """Read a file as the `dtype` that the dump names: MindSpore's hold bfloat16 as float32. Raises ValueError."""
    try:
        if not path.is_file():
            raise OSError("it is missing")
        return np.array(_load_as_stored(path), numpy_dtype(dtype), order="C")
    except Exception as error:  # a stranger's pickle can raise anything
        raise ValueError(f"{path} can't be read: {str(error)[:200]}") from None


def _load_as_stored(path: Path) -> NDArray[Any]:
    if path.suffix == ".npy":
        return np.load(path, mmap_mode="r", allow_pickle=False)
    return _load_torch(path)


def _load_torch(path: Path) -> NDArray[Any]:
    with zipfile.ZipFile(path) as archive:
        members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
        if any(member.compress_type != zipfile.ZIP_STORED for member in members.values()):
            raise ValueError("it is compressed, as torch never does")
        if members["data.pkl"].file_size > MAX_PICKLE_BYTES:
            raise ValueError("it describes more than one tensor")
        described = _Unpickler(io.BytesIO(archive.read(members["data.pkl"]))).load()
        if not isinstance(described, _Tensor):
            raise ValueError("it holds no tensor")
        storage, offset, shape, strides, *rest = described
        _, dtype_name, key, *_ = storage
        if dtype_name is None:
            # An untyped storage, whose dtype comes after `requires_grad` and the hooks.
            dtype_name = rest[2]
        dtype = numpy_dtype(dtype_name)
        if dtype.hasobject or np.prod(shape, dtype=float) * dtype.itemsize > MAX_FILE_BYTES:
            raise ValueError(f"it is past the limit of {MAX_FILE_BYTES >> 30} GiB, or holds no numbers")
        content = archive.read(members[f"data/{key}"])
        byte_strides = [stride * dtype.itemsize for stride in strides]
        # numpy refuses strides that lead out of the buffer.
        return np.ndarray(shape, dtype, content, offset * dtype.itemsize, byte_strides)


class _Tensor(tuple[Any, ...]):
    """The arguments that torch would rebuild it from."""


class _Unpickler(pickle.Unpickler):
    """Gives stand-ins for the few names that the pickle of a tensor uses, and refuses every other."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch._utils" and name in ("_rebuild_tensor_v2", "_rebuild_tensor_v3"):
            return lambda *arguments: _Tensor(arguments)
        if (module, name) == ("torch._utils", "_rebuild_parameter"):
            return lambda tensor, *_: tensor
        if (module, name) == ("collections", "OrderedDict"):
            return lambda: OrderedDict()
        if (module, name) == ("torch.storage", "UntypedStorage"):
            return None
        if module == "torch" and (name.removesuffix("Storage") in STORAGES or name.startswith(("float8_", "uint"))):
            return STORAGES.get(name.removesuffix("Storage"), name)
        raise ValueError(f"it asks for {module}.{name}, and only weights are loaded")

    def persistent_load(self, pid: Any) -> Any:
        return pid
