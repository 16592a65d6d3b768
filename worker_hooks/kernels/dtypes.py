"""The element types that the kernels read. A type's code is its index, shared with totals.h."""

import ml_dtypes
import numpy as np

FLOAT8_NAMES = ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu")
NAMES = (
    *("float32", "bfloat16", "float16", "float64"),
    *("bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"),
    *FLOAT8_NAMES,
)
CODES = {name: code for code, name in enumerate(NAMES)}
NUMPY_DTYPES = tuple(np.dtype(getattr(ml_dtypes, name, name)) for name in NAMES)

# A complex tensor is read as a real one with a last dim of 2.
COMPLEX_PARTS = {"complex32": "float16", "complex64": "float32", "complex128": "float64"}


def float8_values() -> bytes:
    """The value of every bit pattern of every float8 type, as doubles."""
    patterns = np.arange(256, dtype=np.uint8)
    with np.errstate(invalid="ignore"):
        return b"".join(patterns.view(NUMPY_DTYPES[CODES[name]]).astype(np.float64).tobytes() for name in FLOAT8_NAMES)
