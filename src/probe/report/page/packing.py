"""Packs what the page's scripts need. Both the chart library and the data travel compressed."""

import base64
import functools
import gzip
import hashlib
import importlib.util
import json
from pathlib import Path
from typing import Any

import numpy as np

# Sixteen bits of a value's mantissa are more than a chart shows, and the rest would not compress.
_MANTISSA_MASK = np.uint32(0xFFFFFF80)


@functools.cache
def chart_library() -> tuple[str, str]:
    """Packed, and its digest."""
    spec = importlib.util.find_spec("plotly")
    assert spec is not None and spec.origin is not None
    source = (Path(spec.origin).parent / "package_data" / "plotly.min.js").read_bytes()
    return _packed(source), digest(source)


def digest(script: bytes) -> str:
    """As a content security policy names a script that may run."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(script).digest()).decode()}'"


def pack(data: Any) -> tuple[str, str]:
    """JSON, and the float32 values of all arrays of floats in it. Those are named there by offset and length."""
    floats = bytearray()

    def plain(value: Any) -> Any:
        if value.dtype.kind != "f":
            return value.tolist()
        offset, largest = len(floats) // 4, np.finfo(np.float32).max
        narrow = np.where(np.isinf(value), value, value.clip(-largest, largest)).astype("<f4")
        floats.extend((narrow.view("<u4") & _MANTISSA_MASK).tobytes())
        return {"$floats": [offset, value.size]}

    text = json.dumps(data, default=plain, allow_nan=False, separators=(",", ":"))
    return _packed(text.encode()), _packed(floats)


def _packed(content: bytes | bytearray) -> str:
    return base64.b64encode(gzip.compress(content, 4, mtime=0)).decode()
