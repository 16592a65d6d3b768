"""The element types that the kernels read. A type's code is its index, shared with totals.h."""

import math
import struct

FLOAT8_NAMES = ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu")
NAMES = (
    *("float32", "bfloat16", "float16", "float64"),
    *("bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"),
    *FLOAT8_NAMES,
)
CODES = {name: code for code, name in enumerate(NAMES)}

# A complex tensor is read as a real one with a last dim of 2.
COMPLEX_PARTS = {"complex32": "float16", "complex64": "float32", "complex128": "float64"}


def float8_values() -> bytes:
    """The value of every bit pattern of every float8 type, as doubles."""
    return b"".join(struct.pack("<d", _float8(name, bits)) for name in FLOAT8_NAMES for bits in range(256))


def _float8(name: str, bits: int) -> float:
    if name == "float8_e8m0fnu":
        return math.nan if bits == 255 else 2.0 ** (bits - 127)
    num_mantissa_bits, has_one_zero = int(name[10]), name.endswith("uz")
    exponent, mantissa = divmod(bits & 127, 1 << num_mantissa_bits)
    sign, bias = -1 if bits & 128 else 1, (64 >> num_mantissa_bits) - (not has_one_zero)
    if bits == 128 if has_one_zero else name.endswith("fn") and bits & 127 == 127:
        return math.nan
    if name == "float8_e5m2" and exponent == 31:
        return math.nan if mantissa else sign * math.inf
    return sign * (bool(exponent) + mantissa / (1 << num_mantissa_bits)) * 2.0 ** (max(exponent, 1) - bias)
