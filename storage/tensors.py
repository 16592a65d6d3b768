"""Saves and loads whole tensors, one safetensors file each. Loading one never runs code."""

from pathlib import Path
from typing import Any

import numpy as np
import safetensors
from numpy.typing import NDArray

from probe.storage import layout
from probe.storage.remote.stores import Store
from probe.utils.errors import DamagedFileError

MAX_FILE_BYTES = 64 << 30
_KEY = "tensor"
_COMPLEX_PARTS = {"complex64": np.float32, "complex128": np.float64}


def numpy_dtype(name: str) -> np.dtype[Any]:
    """The numpy dtype of that name, including bfloat16 and the float8 types."""
    if name.startswith(("bfloat", "float8")):
        import ml_dtypes  # it takes half a second, which each rank would pay at its start

        return np.dtype(getattr(ml_dtypes, name, name))
    return np.dtype(name)


def save(path: Path, array: NDArray[Any]) -> None:
    """Write an array atomically. A complex array is stored as a real one with a last dim of 2."""
    array = np.require(array, requirements="C")
    if array.dtype.name in _COMPLEX_PARTS:
        array = array[..., np.newaxis].view(_COMPLEX_PARTS[array.dtype.name])
    with layout.atomic_write(path) as hidden:
        try:
            safetensors.serialize_file({_KEY: _spec_of(array)}, hidden)
        except safetensors.SafetensorError as error:
            raise OSError(str(error)) from None


def _spec_of(array: NDArray[Any]) -> Any:
    """Before its version 0.8, safetensors takes a copy of the bytes."""
    described: dict[str, Any] = {"dtype": array.dtype.name, "shape": list(array.shape)}
    if hasattr(safetensors, "TensorSpec"):
        return safetensors.TensorSpec(**described, data_ptr=array.ctypes.data, data_len=array.nbytes)
    return described | {"data": array.tobytes()}


def load(store: Store, key: Path, dtype: str) -> NDArray[Any]:
    """Read a tensor that was saved from an array of `dtype`."""
    try:
        stored = dict(safetensors.deserialize(store.read(key, MAX_FILE_BYTES)))[_KEY]
        element = _COMPLEX_PARTS.get(dtype) or numpy_dtype(dtype)
        array = np.frombuffer(bytearray(stored["data"]), element).reshape(stored["shape"])
    except (OSError, KeyError, TypeError, ValueError, safetensors.SafetensorError) as error:
        raise DamagedFileError(f"{store.name(key)} can't be read: {error}") from None
    if dtype in _COMPLEX_PARTS:
        return array.view(dtype)[..., 0]
    return array


def float_limits(dtype: np.dtype[Any]) -> "np.finfo[Any]":
    """Like `np.finfo`, and also for bfloat16 and the float8 types."""
    import ml_dtypes

    return ml_dtypes.finfo(dtype)
