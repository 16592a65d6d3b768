"""The rows of one rank, made a step at a time."""

import itertools
import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from probe.interop.msprobe import entries, tensor_files
from probe.storage.schema import DUMPED, TABLES, Batch
from probe.storage.summaries import summarise

Row = dict[str, Any]
# The recorder's statistics of an array: min, max, mean, norm, the counts of NaN, +Inf, -Inf and zeros, hash, sketch.
Measure = Callable[[NDArray[Any]], Sequence[Any] | None]
_FRAME = re.compile(r"File (.*?), line (\d+), in ([^,]*)")
_LIBRARIES = re.compile(r"(^|[/\\])(torch|torch_npu|mindspore|msprobe|msadapter)[/\\]")


class Call(NamedTuple):
    seq: int | None
    phase: str
    kind: str
    name: str
    module: str | None
    microbatch: int = 0


class SavedTensor(NamedTuple):
    seq: int
    path: Path
    dtype: str


class Rows:
    def __init__(self, rank: int, measure: Measure) -> None:
        self.rank, self.step = rank, 0
        self.damage: list[str] = []
        self.saved: list[SavedTensor] = []
        self.highest_rank = rank
        # Where this step's tensors are, if it has saved any.
        self.tensor_folder: Path | None = None
        self._measure, self._next_seq = measure, itertools.count().__next__
        self._tables: dict[str, list[Row]] = defaultdict(list)
        self._records: list[tuple[Any, ...]] = []
        self._stacks: dict[tuple[str, ...], int] = {}
        self._placements: dict[str, int | None] = {}
        self._modules: set[str] = set()

    def add(self, table: str, **columns: Any) -> int:
        seq = self._next_seq() if columns.get("seq") is None else columns["seq"]
        self._tables[table].append(columns | {"seq": seq, "step": self.step})
        return seq

    def event(self, kind: str, **data: Any) -> None:
        self.add("events", time_ns=0, kind=kind, data=json.dumps(data))

    def call(self, call: Call, parent: Call | None = None, **columns: Any) -> Call:
        seq = self.add("calls", **call._asdict(), parent=parent and parent.seq, **columns)
        return call._replace(seq=seq)

    def module(self, name: str, kind: str | None, parameters: list[str]) -> None:
        if name and name not in self._modules:
            parent = name.rpartition(".")[0]
            self._modules.add(name)
            self.add("modules", name=name, parent=parent or None, type=kind or "", parameters=parameters)

    def stack(self, frames: Sequence[str]) -> int | None:
        """A dump has the innermost frame first."""
        if (key := tuple(frames)) and key not in self._stacks:
            found = [each.groups() for each in map(_FRAME.match, map(str, key)) if each]
            own = (f"{path}:{line}" for path, line, _ in found if not _LIBRARIES.search(path))
            self._stacks[key] = len(self._stacks) + 1
            texts = [f"{path}:{line} in {function}" for path, line, function in reversed(found)]
            self.add("stacks", stack=self._stacks[key], source=next(own, None), frames=texts)
        return self._stacks.get(key)

    def record(self, call: Call, role: str, slot: str, tensor: Row, unread: str | None = None) -> None:
        dtype, shape = entries.dtype_name(tensor["dtype"]), entries.shape(tensor["shape"])
        seq, checksum = self._next_seq(), tensor.get("md5") or None
        moments = [entries.number(tensor.get(key)) for key in ("Min", "Max", "Mean", "Norm")]
        if unread is None and moments == [None] * 4 and not checksum and shape != [0] and "counts" not in tensor:
            unread = "not in the dump"
        statistics = self._of_file(seq, tensor.get("data_name"), dtype) if self.tensor_folder else None
        sketch = num_zero = None
        if statistics is not None:
            unread, sketch, num_zero = None, list(statistics[9]), statistics[7]
        else:
            statistics = summarise(dtype, shape or (), moments, tensor.get("counts", (None,) * 3), checksum)
        finite = [None if unread or math.isnan(each) else each for each in statistics[:4]]
        counts = (
            (None,) * 5
            if unread
            else (statistics[4], statistics[5] + statistics[6], statistics[6], num_zero, statistics[8])
        )
        crc32 = int(checksum, 16) if isinstance(checksum, str) and re.fullmatch("[0-9a-f]{8}", checksum) else None
        placement = self._placement(tensor, shape) if "placements" in tensor and shape is not None else None
        self._records.append(
            (
                *(self.step, seq, call.microbatch, call.seq, call.phase, call.kind, call.name, call.module, role, slot),
                *(dtype, shape, "unknown", placement, False, unread, *finite, *counts, sketch, crc32, None),
            )
        )

    def end_step(self) -> Batch:
        for text in self.damage[:3]:
            self.event("gap", reason=text, lost_collectives=True)
        self.add("steps", time_ns=None, ended_by=DUMPED)
        batch = {table: pa.Table.from_pylist(rows, TABLES[table]) for table, rows in self._tables.items()}
        if self._records:
            schema = TABLES["records"]
            columns = zip(zip(*self._records, strict=True), schema, strict=True)
            batch["records"] = pa.Table.from_arrays(
                [pa.array(each, field.type) for each, field in columns], schema=schema
            )
        self._tables, self._records, self.damage = defaultdict(list), [], []
        return batch

    def discard_step(self, reason: str) -> None:
        self._tables, self._records, self.damage = defaultdict(list), [], [reason]

    def _of_file(self, seq: int, name: Any, dtype: str) -> Sequence[Any] | None:
        """A name never leads out of the folder, and the dump's own word on where that is is never followed."""
        if not isinstance(name, str) or name == "-1" or self.tensor_folder is None:
            return None
        path = self.tensor_folder / Path(name).name
        try:
            array = tensor_files.load(path, dtype)
        except ValueError as error:
            self.damage.append(f"{error}. Its statistics stand in")
            return None
        self.saved.append(SavedTensor(seq, path, dtype))
        self.add("tensors", record=seq, dtype=dtype, num_bytes=array.nbytes)
        return self._measure(array)

    def _placement(self, tensor: Row, shape: list[int]) -> int | None:
        """A dump has no whole shape, so shards are taken to be even. Some entries don't fit their mesh."""
        key = repr((tensor.get("device_mesh"), tensor["placements"], shape))
        if key not in self._placements:
            mesh, whole, kinds = np.array(tensor.get("device_mesh") or [], np.int64), list(shape), []
            for each, size in zip(tensor["placements"], mesh.shape, strict=False):
                ((kind, details),) = each.items()
                if "dim" in details:
                    whole[details["dim"]] *= size
                kinds.append(
                    f"Shard({details['dim']})"
                    if "dim" in details
                    else kind + "".join(f"({x})" for x in details.values())
                )
            self._placements[key] = None
            if len(tensor["placements"]) == mesh.ndim and self.rank in mesh:
                self._placements[key], self.highest_rank = (
                    len(self._placements),
                    max(self.highest_rank, int(mesh.max())),
                )
                columns = {"mesh_shape": list(mesh.shape), "mesh_ranks": mesh.flatten().tolist(), "global_shape": whole}
                self.add("placements", placement=self._placements[key], placements=kinds, **columns)
        return self._placements[key]
