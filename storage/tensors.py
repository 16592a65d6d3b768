"""Whole tensors, one safetensors file each. Loading one never runs code."""

from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import safetensors
from numpy.typing import NDArray

from . import layout
from .errors import DamagedFileError

_KEY = "tensor"
_COMPLEX_PARTS = {"complex32": np.float16, "complex64": np.float32, "complex128": np.float64}


def save(path: Path, dtype: str, shape: tuple[int, ...], address: int, num_bytes: int) -> None:
    """Write contiguous memory. A complex tensor is given as a real one with a last dim of 2."""
    spec = safetensors.TensorSpec(dtype=dtype, shape=list(shape), data_ptr=address, data_len=num_bytes)
    with layout.appearing(path) as hidden:
        try:
            safetensors.serialize_file({_KEY: spec}, hidden)
        except safetensors.SafetensorError as error:
            raise OSError(str(error)) from None


def load(path: Path, dtype: str) -> NDArray[Any]:
    """Read a tensor whose record gives its dtype as `dtype`."""
    try:
        stored = dict(safetensors.deserialize(path.read_bytes()))[_KEY]
        element = np.dtype(_COMPLEX_PARTS.get(dtype) or getattr(ml_dtypes, dtype, dtype))
        array = np.frombuffer(bytearray(stored["data"]), element).reshape(stored["shape"])
    except (OSError, KeyError, TypeError, ValueError, safetensors.SafetensorError) as error:
        raise DamagedFileError(f"{path} can't be read: {error}") from None
    if dtype in _COMPLEX_PARTS:
        wide = dtype == "complex128"
        return array.astype(np.float64 if wide else np.float32).view(np.complex128 if wide else np.complex64)[..., 0]
    return array
