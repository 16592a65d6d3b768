"""Lists the tensors of a safetensors file. Its library can't slice a bfloat16 tensor without a framework."""

import json
from pathlib import Path

from probe.interop.checkpoints.stored_tensor import Extent, Part, Parts, as_shape

# The format's own limit.
MAX_HEADER_BYTES = 100_000_000
_DTYPES = {"BOOL": "bool", "BF16": "bfloat16", "C64": "complex64"}
_DTYPES |= {"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu"}
_DTYPES |= {"F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2FNUZ": "float8_e5m2fnuz"}
_DTYPES |= {f"F{bits}": f"float{bits}" for bits in (16, 32, 64)}
_DTYPES |= {f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)}
_DTYPES |= {f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)}


def list_parts(path: Path) -> Parts:
    file_bytes = path.stat().st_size
    with path.open("rb") as file:
        header_bytes = int.from_bytes(file.read(8), "little")
        if header_bytes > min(MAX_HEADER_BYTES, file_bytes - 8):
            raise ValueError("it has no header of safetensors")
        header = json.loads(file.read(header_bytes))
    # torch's distributed checkpoints say there where each rank's shards lie.
    places = json.loads((header.pop("__metadata__", None) or {}).get("DCP_SHARDING_INFO", "{}"))
    parts: Parts = {}
    for name, entry in header.items():
        if entry["dtype"] not in _DTYPES:
            parts[name] = f"its dtype is {entry['dtype']}"
            continue
        start, stop = as_shape(entry["data_offsets"])
        extent = Extent(path, 8 + header_bytes + start, _DTYPES[entry["dtype"]], as_shape(entry["shape"]))
        if extent.num_bytes != stop - start or extent.offset + extent.num_bytes > file_bytes:
            raise ValueError(f"{name} is cut short")
        place = as_shape(places[name]["saved_offsets"]) if name in places else None
        parts[name] = Part(extent, place)
    return parts
