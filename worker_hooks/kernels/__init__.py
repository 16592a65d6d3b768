"""One pass over a tensor's memory gives its statistics, counts, hash and sketch.

`measure` is the C kernel where that was built, and the numpy one of reference.py otherwise.
"""

import gc
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from probe.worker_hooks.kernels import blocks, dtypes, reference
from probe.worker_hooks.kernels.statistics import repeated

measure: Callable[..., bytes]
try:
    from probe.worker_hooks.kernels import _native
except ImportError:
    IS_NATIVE = False
    measure = reference.measure
else:
    IS_NATIVE = True
    _native.set_float8_values(dtypes.float8_values())
    measure = _native.measure


def share_loaded_threads() -> None:
    """Spread large tensors over the OpenMP threads of the framework, once that is imported."""
    if IS_NATIVE:
        _native.share_loaded_threads()


def bind_writers(*state: Any) -> tuple[Any, Any] | None:
    """Native versions of the writer's `put` and `put_shared`. writer.h says what `state` holds."""
    if not IS_NATIVE:
        return None
    return _native.bind_writers(*state)


def fingerprint(address: int, numel: int, *, is_float32: bool) -> int:
    """Of contiguous float32 or bfloat16 values. Only with the C module."""
    return _native.fingerprint(address, numel, is_float32)


def current_frames() -> dict[int, FrameType]:
    """`sys._current_frames`, whose result is safe to walk while the threads run on. native.c says why that is not."""
    return _native.current_frames() if IS_NATIVE else sys._current_frames()


def gc_seconds() -> float | None:
    """The time of all garbage collections since the first call. None without the C module."""
    if not IS_NATIVE:
        return None
    if _native.time_collection not in gc.callbacks:
        gc.callbacks.append(_native.time_collection)
    return _native.gc_seconds()


def stop_timing_gc() -> None:
    if IS_NATIVE and _native.time_collection in gc.callbacks:
        gc.callbacks.remove(_native.time_collection)


def measure_array(array: NDArray[Any]) -> bytes | None:
    """Packed statistics of a numpy array, or None if it does not hold native numbers."""
    if not array.dtype.isnative:
        return None
    if array.dtype.name in dtypes.COMPLEX_PARTS:
        array = array[..., np.newaxis].view(dtypes.COMPLEX_PARTS[array.dtype.name])
    code = dtypes.CODES.get(array.dtype.name)
    if code is None or any(stride % array.itemsize for stride in array.strides):
        return None
    strides = tuple(stride // array.itemsize for stride in array.strides)
    num_repeats = blocks.num_repeats_to_skip(array.shape, strides)
    if num_repeats == 1:
        return measure(code, array.ctypes.data, array.shape, strides)
    once = array[blocks.without_repeats(strides)]
    return repeated(measure(code, once.ctypes.data, once.shape, strides), num_repeats)
