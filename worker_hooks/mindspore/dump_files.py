"""Parses the files of MindSpore's kernel dump: `.npy` tensors, and `statistic.csv`."""

import csv
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from probe.storage.summaries import Summary, summarise
from probe.storage.tensors import numpy_dtype
from probe.worker_hooks.framework import TensorMeta

_FILE_NAME = re.compile(
    r"(?P<op_type>[^.]+)\.(?P<kernel>.+)\.\d+\.\d+\.(?P<time_us>\d+)"
    r"\.(?P<role>input|output)\.(?P<slot>\d+)\.[^.]+(?:\.(?P<dtype>[^.]+))?\.npy"
)
# The magic string, the version and the header's length.
_NPY_PREFIX_BYTES = 10


class DumpedTensor(NamedTuple):
    """One input or output of a kernel."""

    time_us: int
    op_type: str
    kernel: str
    role: str
    slot: str
    dtype: str
    # A file with the tensor, or its line of `statistic.csv`.
    content: Path | dict[str, str]


def list_tensors(folders: list[Path]) -> list[DumpedTensor]:
    """All that is dumped in these folders, oldest first."""
    tensors: list[DumpedTensor] = []
    for folder in folders:
        tensors += _from_npy_files(folder)
        tensors += _from_statistics(folder)
    return sorted(tensors, key=lambda tensor: tensor[:-1])


def load_array(path: Path, dtype: str) -> NDArray[Any]:
    """Load a dumped tensor. numpy has no bfloat16, so the dtype in the header of such a file is ignored."""
    if dtype != "bfloat16":
        return np.load(path, mmap_mode="r")
    header, _, values = path.read_bytes()[_NPY_PREFIX_BYTES:].partition(b"\n")
    shape_text = header.partition(b"'shape'")[2]
    shape = [int(size) for size in re.findall(rb"\d+", shape_text)]
    is_float32 = len(values) == 4 * int(np.prod(shape))
    stored_dtype = np.float32 if is_float32 else numpy_dtype("bfloat16")
    return np.frombuffer(values, stored_dtype).reshape(shape).astype(numpy_dtype("bfloat16"))


def parse_summary(row: dict[str, str], dtype: str) -> tuple[TensorMeta, Summary]:
    """What a line of `statistic.csv` says of its tensor."""
    shape = tuple(int(size) for size in re.findall(r"\d+", row["Shape"]))
    moments = [_number(row, f"{name} Value") for name in ("Min", "Max", "Avg", "L2Norm")]
    counts = [_count(row, f"{name} Count") for name in ("NaN", "Positive Inf", "Negative Inf")]
    checksum = row.get("SHA1") or row.get("MD5")
    return TensorMeta(dtype.lower(), shape, "npu"), summarise(dtype, shape, moments, counts, checksum)


def _from_npy_files(folder: Path) -> Iterator[DumpedTensor]:
    # A name that would be too long is a number, and `mapping.csv` has the real one.
    full_names = {}
    mapping = folder / "mapping.csv"
    if mapping.exists():
        full_names = {row[0]: row[1] for row in csv.reader(mapping.read_text().splitlines()) if len(row) == 2}
    for path in folder.glob("*.npy"):
        match = _FILE_NAME.fullmatch(full_names.get(path.name, path.name))
        if match:
            dtype = (match["dtype"] or "").lower()
            time_us = int(match["time_us"])
            yield DumpedTensor(time_us, match["op_type"], match["kernel"], match["role"], match["slot"], dtype, path)


def _from_statistics(folder: Path) -> Iterator[DumpedTensor]:
    path = folder / "statistic.csv"
    if not path.exists():
        return
    for row in csv.DictReader(path.read_text().splitlines()):
        kernel = row["Op Name"].replace("/", "_").replace(".", "_")
        yield DumpedTensor(int(row["Timestamp"]), row["Op Type"], kernel, row["IO"], row["Slot"], row["Data Type"], row)


def _number(row: dict[str, str], column: str) -> float | None:
    try:
        return float(row.get(column) or "")
    except ValueError:  # a dtype that has no such statistic
        return None


def _count(row: dict[str, str], column: str) -> int | None:
    number = _number(row, column)
    if number is None:
        return None
    return int(number)
