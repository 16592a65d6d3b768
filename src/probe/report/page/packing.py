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
from numpy.typing import NDArray

from probe.report.overview.axes import as_float32

_FLOAT32 = np.dtype("<f4")


@functools.cache
def chart_library() -> tuple[str, str]:
    """plotly.js, packed, and its digest."""
    spec = importlib.util.find_spec("plotly")
    assert spec is not None and spec.origin is not None
    source = (Path(spec.origin).parent / "package_data" / "plotly.min.js").read_bytes()
    return _packed(source), digest(source)


def digest(script: bytes) -> str:
    """As a content security policy names a script that may run."""
    encoded = base64.b64encode(hashlib.sha256(script).digest()).decode()
    return f"'sha256-{encoded}'"


def pack(data: Any) -> tuple[str, str]:
    """JSON, and the float32 values of all arrays of floats in it. Those are named there by offset and length."""
    floats = bytearray()

    def encode_array(array: NDArray[Any]) -> Any:
        if array.dtype.kind != "f":
            return array.tolist()
        offset = len(floats) // _FLOAT32.itemsize
        floats.extend(as_float32(array).astype(_FLOAT32).tobytes())
        return {"$floats": [offset, array.size]}

    text = json.dumps(data, default=encode_array, allow_nan=False, separators=(",", ":"))
    return _packed(text.encode()), _packed(floats)


def _packed(content: bytes | bytearray) -> str:
    return base64.b64encode(gzip.compress(content, 4, mtime=0)).decode()
