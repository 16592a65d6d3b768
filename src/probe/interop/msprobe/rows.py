"""Builds the tables of one imported rank, a step at a time."""

import itertools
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
from probe.storage.events import Event, Gap
from probe.storage.schema import DUMPED, TABLES, Batch
from probe.storage.summaries import summarise

# Of one step, this many messages about damage are stored.
MAX_GAPS = 3

Row = dict[str, Any]
# The recorder's statistics of an array: min, max, mean, norm, the counts of NaN, +Inf, -Inf and zeros, hash, sketch.
Measure = Callable[[NDArray[Any]], Sequence[Any] | None]
_FRAME = re.compile(r"File (.*?), line (\d+), in ([^,]*)")
_LIBRARIES = re.compile(r"(^|[/\\])(torch|torch_npu|mindspore|msprobe|msadapter)[/\\]")


class Call(NamedTuple):
    """The columns that a call shares with its records. `seq` is None until the call has been added."""

    seq: int | None
    phase: str
    kind: str
    name: str
    module: str | None
    microbatch: int = 0


class SavedTensor(NamedTuple):
    """A tensor file of the dump, and the `seq` of its record."""

    seq: int
    path: Path
    dtype: str


class Rows:
    """Collects one rank's rows of the current `step`, until `end_step` returns them as tables."""

    def __init__(self, rank: int, measure: Measure) -> None:
        self.rank = rank
        self.step = 0
        # What is wrong with the current step's files.
        self.damage: list[str] = []
        self.saved: list[SavedTensor] = []
        # The highest rank that any group or mesh has named.
        self.highest_rank = rank
        # Where this step's tensors are, if it has saved any.
        self.tensor_folder: Path | None = None
        self._measure = measure
        self._next_seq = itertools.count().__next__
        self._tables: dict[str, list[Row]] = defaultdict(list)
        # Records are many, so each is a tuple in the order of the table's columns.
        self._records: list[tuple[Any, ...]] = []
        self._stacks: dict[tuple[str, ...], int] = {}
        self._placements: dict[str, int | None] = {}
        self._modules: set[str] = set()

    def add(self, table: str, **columns: Any) -> int:
        """Add a row to any table but `records`. Returns its `seq`, which is a new one unless given."""
        seq = columns.get("seq")
        if seq is None:
            seq = self._next_seq()
        self._tables[table].append(columns | {"seq": seq, "step": self.step})
        return seq

    def event(self, event: Event) -> None:
        self.add("events", time_ns=0, kind=event.kind, data=event.to_json())

    def call(self, call: Call, parent: Call | None = None, **columns: Any) -> Call:
        """Add a call, and return it with its `seq`."""
        seq = self.add("calls", **call._asdict(), parent=parent and parent.seq, **columns)
        return call._replace(seq=seq)

    def module(self, name: str, class_name: str | None, parameters: list[str]) -> None:
        """Add a module, unless it is known."""
        if name and name not in self._modules:
            parent = name.rpartition(".")[0]
            self._modules.add(name)
            self.add("modules", name=name, parent=parent or None, type=class_name or "", parameters=parameters)

    def stack(self, frames: Sequence[str]) -> int | None:
        """The number of a stack, which is added on first use. A dump has the innermost frame first."""
        key = tuple(frames)
        if key and key not in self._stacks:
            self._stacks[key] = len(self._stacks) + 1
            source, texts = _parse_stack(key)
            self.add("stacks", stack=self._stacks[key], source=source, frames=texts)
        return self._stacks.get(key)

    def record(self, call: Call, role: str, slot: str, tensor: Row, unread: str | None = None) -> None:
        """Add the record of a tensor. It is measured if the dump has saved it. Else the dump's statistics serve."""
        dtype = entries.dtype_name(tensor["dtype"])
        shape = entries.shape(tensor["shape"])
        seq = self._next_seq()
        checksum = tensor.get("md5") or None
        moments = [entries.number(tensor.get(key)) for key in ("Min", "Max", "Mean", "Norm")]
        if unread is None and moments == [None] * 4 and not checksum and shape != [0] and "counts" not in tensor:
            unread = "not in the dump"
        measured = self._measure_file(seq, tensor.get("data_name"), dtype)
        if measured is not None:
            unread = None
            statistics = _statistics_columns(measured)
        else:
            summary = summarise(dtype, shape or (), moments, tensor.get("counts", (None,) * 3), checksum)
            statistics = _statistics_columns((*summary, None))
        if unread:
            statistics = [None] * len(statistics)
        crc32 = None
        if isinstance(checksum, str) and re.fullmatch("[0-9a-f]{8}", checksum):
            crc32 = int(checksum, 16)  # msprobe's "md5" is a CRC-32
        placement = None
        if "placements" in tensor and shape is not None:
            placement = self._placement(tensor, shape)
        requires_grad = tensor.get("requires_grad")
        if not isinstance(requires_grad, bool):
            requires_grad = None
        where = (self.step, seq, call.microbatch, call.seq, call.phase, call.kind, call.name, call.module, role, slot)
        meta = (dtype, shape, "unknown", placement, False, unread)
        self._records.append((*where, *meta, *statistics, crc32, None, requires_grad))

    def end_step(self) -> Batch:
        """The step's tables, with its damage as `Gap` events."""
        for reason in self.damage[:MAX_GAPS]:
            self.event(Gap(reason=reason, lost_collectives=True))
        self.add("steps", time_ns=None, ended_by=DUMPED)
        batch = {table: pa.Table.from_pylist(rows, TABLES[table]) for table, rows in self._tables.items()}
        if self._records:
            schema = TABLES["records"]
            columns = zip(*self._records, strict=True)
            arrays = [pa.array(column, field.type) for column, field in zip(columns, schema, strict=True)]
            batch["records"] = pa.Table.from_arrays(arrays, schema=schema)
        self._clear()
        return batch

    def discard_step(self, reason: str) -> None:
        """Drop the step's rows, and note why."""
        self._clear()
        self.damage.append(reason)

    def _clear(self) -> None:
        self._tables = defaultdict(list)
        self._records = []
        self.damage = []

    def _measure_file(self, seq: int, name: Any, dtype: str) -> Sequence[Any] | None:
        """A name never leads out of the folder, and the dump's own word on where that is is never followed."""
        if self.tensor_folder is None or not isinstance(name, str) or name == "-1":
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
        """The number of a DTensor's layout, which is added on first use. None for one that doesn't fit its mesh."""
        key = repr((tensor.get("device_mesh"), tensor["placements"], shape))
        if key in self._placements:
            return self._placements[key]
        mesh = np.array(tensor.get("device_mesh") or [], np.int64)
        placements, global_shape = _parse_placements(tensor["placements"], mesh.shape, shape)
        if len(tensor["placements"]) != mesh.ndim or self.rank not in mesh:
            self._placements[key] = None
            return None
        number = len(self._placements) + 1
        self._placements[key] = number
        self.highest_rank = max(self.highest_rank, int(mesh.max()))
        self.add(
            "placements",
            placement=number,
            placements=placements,
            mesh_shape=list(mesh.shape),
            mesh_ranks=mesh.flatten().tolist(),
            global_shape=global_shape,
        )
        return number


def _statistics_columns(statistics: Sequence[Any]) -> list[Any]:
    """A record's columns from `min` to `sketch`, from values in the order that a `Measure` gives them."""
    *moments, num_nan, num_pos_inf, num_neg_inf, num_zero, digest, sketch = statistics
    if sketch is None:
        num_zero = None  # a summary has neither
    else:
        sketch = list(sketch)
    finite = [None if math.isnan(moment) else moment for moment in moments]
    return [*finite, num_nan, num_pos_inf + num_neg_inf, num_neg_inf, num_zero, digest, sketch]


def _parse_stack(frames: Sequence[str]) -> tuple[str | None, list[str]]:
    """The innermost line of the user's own code, and all frames from the outermost on."""
    source = None
    texts = []
    for frame in reversed(frames):
        if match := _FRAME.match(str(frame)):
            path, line, function = match.groups()
            texts.append(f"{path}:{line} in {function}")
            if not _LIBRARIES.search(path):
                source = f"{path}:{line}"
    return source, texts


def _parse_placements(
    placements: list[Row], mesh_shape: Sequence[int], shape: list[int]
) -> tuple[list[str], list[int]]:
    """The placements as text, and the global shape. A dump lacks that, so shards are taken to be even."""
    texts = []
    global_shape = list(shape)
    for placement, size in zip(placements, mesh_shape, strict=False):
        ((kind, details),) = placement.items()
        if "dim" in details:
            global_shape[details["dim"]] *= size
            texts.append(f"Shard({details['dim']})")
        else:
            texts.append(kind + "".join(f"({detail})" for detail in details.values()))
    return texts, global_shape
