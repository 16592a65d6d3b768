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
    values = [_float8(name, bits) for name in FLOAT8_NAMES for bits in range(256)]
    return struct.pack(f"<{len(values)}d", *values)


def _float8(name: str, bits: int) -> float:
    """Decode one bit pattern. In a name, "fn" means no infinities, and "uz" no negative zero."""
    if name == "float8_e8m0fnu":
        return math.nan if bits == 255 else 2.0 ** (bits - 127)
    has_negative_zero = not name.endswith("uz")
    if bits == 128 and not has_negative_zero:
        return math.nan
    if bits & 127 == 127 and name.endswith("fn"):
        return math.nan

    num_mantissa_bits = int(name[len("float8_e4m")])
    exponent, mantissa = divmod(bits & 127, 1 << num_mantissa_bits)
    sign = -1 if bits & 128 else 1
    if name == "float8_e5m2" and exponent == 31:
        if mantissa:
            return math.nan
        return sign * math.inf

    bias = 64 >> num_mantissa_bits
    if has_negative_zero:
        bias -= 1
    fraction = mantissa / (1 << num_mantissa_bits)
    if exponent == 0:  # subnormal
        return sign * fraction * 2.0 ** (1 - bias)
    return sign * (1 + fraction) * 2.0 ** (exponent - bias)
