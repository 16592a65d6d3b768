"""Task `kernel`: records what MindSpore has dumped of a graph's kernels, as operators."""

import csv
import json
import re
import shutil
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from probe.storage.summaries import Summary, summarise
from probe.storage.tensors import numpy_dtype
from probe.worker_hooks.calls import BACKWARD, FORWARD, OPTIMIZER
from probe.worker_hooks.capture.module_registry import ModuleRegistry
from probe.worker_hooks.framework import TensorMeta
from probe.worker_hooks.recorder import Recorder

_FILE = re.compile(r"([^.]+)\.(.+)\.\d+\.\d+\.(\d+)\.(input|output)\.(\d+)\.[^.]+(?:\.([^.]+))?\.npy")


class Dumped(NamedTuple):
    time_us: int
    kind: str
    kernel: str
    role: str
    slot: str
    dtype: str
    # A file with the tensor, or its line of `statistic.csv`.
    content: Path | dict[str, str]


class KernelDump:
    def __init__(self, recorder: Recorder, names: ModuleRegistry, folder: Path) -> None:
        self._recorder, self._names, self._folder = recorder, names, folder
        self._scopes: dict[str, list[str]] = {}
        self._widened: set[int] = set()

    def read_back(self, *, is_wanted: bool) -> None:
        """All that has been dumped since the last time. The files are deleted."""
        folders = list(self._folder.glob("rank_*/probe/*/*"))
        dumped = [each for folder in folders for each in (*_files(folder), *_lines(folder))] if is_wanted else []
        dumped.sort(key=lambda each: each[:-1])
        kernels = self._recorder.capture.kernels
        if is_wanted and not dumped and not kernels.only:
            message = "MindSpore dumped no kernel of a graph. Enter attach before communication.init and any compile"
            message += ", and check the names in kernels" * bool(kernels.names)
            self._recorder.diagnostics.warn("kernels", message)
        self._widened.clear()
        by_kernel: dict[str, list[Dumped]] = {}
        for each in dumped:
            by_kernel.setdefault(each.kernel, []).append(each)
        # Kernels run side by side, but none begins before those that it depends on have ended.
        for files in by_kernel.values():
            self._record(files)
        for folder in folders:
            shutil.rmtree(folder, ignore_errors=True)

    def _record(self, files: list[Dumped]) -> None:
        recorder, scope = self._recorder, self._scope(files[0].kernel)
        is_update = any(part.startswith("optimizer-") for part in scope)
        phase = BACKWARD if scope[0] == "Gradients" else OPTIMIZER if is_update else FORWARD
        site = recorder.policy.sites.get("op", f"ops.{files[0].kind}", self._module(scope))
        arrays = self._load_all(files) if isinstance(files[0].content, Path) else []
        if site.is_selected and (
            recorder.policy.wants_backward if phase == BACKWARD else recorder.policy.wants_forward
        ):
            arguments = json.dumps({"args": [], "kwargs": {"kernel": "/".join(scope)}})
            call = recorder.writer.begin(site, phase, recorder.clock.microbatch, 0, arguments)
            for index, each in enumerate(files):
                if isinstance(each.content, Path):
                    recorder.writer.record(call, each.role, each.slot, arrays[index])
                else:
                    recorder.writer.record_summary(call, each.role, each.slot, *_summary(each.dtype, each.content))

    def _load_all(self, files: list[Dumped]) -> list[NDArray[Any]]:
        """A CPU runs some float16 kernels in float32, and half of each result is then dumped as if it were float16."""
        arrays: list[NDArray[Any]] = []
        for each in files:
            array = _load(each)
            if array.dtype == np.float16:
                inputs = {
                    earlier.dtype.name for file, earlier in zip(files, arrays, strict=False) if file.role == "input"
                }
                if each.role == "output" and each.kind != "Cast" and inputs & {"float32", "float16"} == {"float32"}:
                    self._widened.add(zlib.crc32(array.tobytes()))
                    self._recorder.diagnostics.warn(
                        "widened", "MindSpore dumps only half of some float16 kernels' results"
                    )
                if self._widened and zlib.crc32(array.tobytes()) in self._widened:
                    array = array.reshape(-1)[: array.size // 2 * 2].view(np.float32)
            arrays.append(array)
        return arrays

    def _scope(self, kernel: str) -> list[str]:
        """A file's name has underscores for the slashes, and the execution order has the name itself."""
        if kernel not in self._scopes:
            for path in self._folder.glob("rank_*/execution_order/ms_execution_order_*.csv"):
                for parts in (line.split("/") for line in path.read_text().splitlines()):
                    self._scopes |= {"_".join(each).replace(".", "_"): each for each in (parts, parts[:-1])}
            cell, _, last = kernel.rpartition("_")  # the casts that are put in last are not listed
            self._scopes.setdefault(kernel, [*self._scopes.get(cell, ()), last])
        return self._scopes[kernel]

    def _module(self, scope: list[str]) -> str | None:
        """Cells appear as `attribute-Class`, and the model is the one whose class names one."""
        cells = [part.rpartition("-") for part in scope[:-1] if "-" in part]
        models = {model.site.name for model in self._names.models}
        first = next((index for index, (_, _, kind) in enumerate(cells) if kind in models), None)
        if first is not None:
            return ".".join([cells[first][2], *(attribute for attribute, _, _ in cells[first + 1 :])])
        paths = (".".join([model, *(attribute for attribute, _, _ in cells)]) for model in sorted(models))
        known = {named.site.name for named in self._names.known.values()}
        return next((path for path in paths if path in known and cells), cells[-1][2] if cells else None)


def _files(folder: Path) -> Iterator[Dumped]:
    """A name that would be too long is a number, and `mapping.csv` has the real one."""
    names = {}
    if (mapping := folder / "mapping.csv").exists():
        names = {row[0]: row[1] for row in csv.reader(mapping.read_text().splitlines()) if len(row) == 2}
    for path in folder.glob("*.npy"):
        if found := _FILE.fullmatch(names.get(path.name, path.name)):
            yield Dumped(int(found[3]), found[1], found[2], found[4], found[5], (found[6] or "").lower(), path)


def _lines(folder: Path) -> Iterator[Dumped]:
    path = folder / "statistic.csv"
    for row in csv.DictReader(path.read_text().splitlines()) if path.exists() else ():
        kernel = row["Op Name"].replace("/", "_").replace(".", "_")
        yield Dumped(int(row["Timestamp"]), row["Op Type"], kernel, row["IO"], row["Slot"], row["Data Type"], row)


def _summary(dtype: str, row: dict[str, str]) -> tuple[TensorMeta, Summary]:
    def number(column: str) -> float | None:
        try:
            return float(row.get(column) or "")
        except ValueError:  # a dtype that has no such statistic
            return None

    shape = tuple(int(size) for size in re.findall(r"\d+", row["Shape"]))
    moments = [number(f"{name} Value") for name in ("Min", "Max", "Avg", "L2Norm")]
    counts = [number(f"{name} Count") for name in ("NaN", "Positive Inf", "Negative Inf")]
    summary = summarise(dtype, shape, moments, [None if each is None else int(each) for each in counts])
    return TensorMeta(dtype.lower(), shape, "npu"), summary


def _load(dumped: Dumped) -> NDArray[Any]:
    """numpy has no bfloat16, so the file's own description of one can't be taken at its word."""
    assert isinstance(dumped.content, Path)
    if dumped.dtype != "bfloat16":
        return np.load(dumped.content, mmap_mode="r")
    content = dumped.content.read_bytes()
    header, _, values = content[10:].partition(b"\n")
    shape = [int(size) for size in re.findall(rb"\d+", header.partition(b"'shape'")[2])]
    is_widened = len(values) == 4 * int(np.prod(shape))
    array = np.frombuffer(values, np.float32 if is_widened else numpy_dtype("bfloat16")).reshape(shape)
    return array.astype(numpy_dtype("bfloat16"))
