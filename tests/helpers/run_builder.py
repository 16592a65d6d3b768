"""Writes a stored run row by row, so that checks can be tested with no framework and no training.

    job = RunBuilder(num_ranks=2)
    for rank in job.ranks:
        rank.collective("all_reduce", numel=4 + rank.number)
        rank.end_step()
    assert job.open().findings[0].kind == "collective_mismatch"

`simulated_training.py` writes whole training steps with it.
"""

import contextlib
import hashlib
import json
import math
import tempfile
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

import probe
from probe.storage import events, manifest
from probe.storage.layout import DEFAULT_WORLD, RankFiles
from probe.storage.parquet.parts import PartWriter
from probe.storage.remote.stores import Folder
from probe.storage.schema import P2P_OPS, REDUCING_OPS, SKETCH_SIZE, TABLES

_COLUMNS = {table: frozenset(schema.names) for table, schema in TABLES.items()}
# It is removed when the process ends.
_RUNS = tempfile.TemporaryDirectory(prefix="probe-built-runs-")


@dataclass(frozen=True)
class Tensor:
    """The statistics of a tensor. Two tensors have the same hash if they have the same `bits`."""

    bits: str = ""
    # Its root mean square, and also its mean and its largest value.
    size: float = 1.0
    num_nan: int = 0
    num_pos_inf: int = 0
    num_neg_inf: int = 0
    dtype: str = "float32"
    shape: tuple[int, ...] = (4, 8)
    # By default, minus `size`.
    min: float | None = None

    @property
    def numel(self):
        return math.prod(self.shape)

    @property
    def hash(self):
        return int.from_bytes(hashlib.sha256(self.bits.encode()).digest()[:8], "big")

    def columns(self):
        norm = self.size * math.sqrt(self.numel)
        return {
            "dtype": self.dtype,
            "shape": self.shape,
            "device": "cpu",
            "min": -self.size if self.min is None else self.min,
            "max": self.size,
            "mean": self.size,
            "norm": norm,
            "num_nan": self.num_nan,
            "num_inf": self.num_pos_inf + self.num_neg_inf,
            "num_neg_inf": self.num_neg_inf,
            "num_zero": 0 if self.size else self.numel,
            "hash": self.hash,
            "sketch": [norm / math.sqrt(SKETCH_SIZE)] * SKETCH_SIZE,
        }


class RankBuilder:
    """One rank's rows, in the order in which they are added. A `source` is a line of the job, as in "train.py:7"."""

    def __init__(self, number, world_size):
        self.number = number
        self.step = 0
        # The rank's clock, which only the test moves.
        self.time_s = 0.0
        self.rows = defaultdict(list)
        self.ending = manifest.Ending(state="returned", time_ns=1)
        self._next_seq = 0
        self._stacks = {}
        self._open_calls = []
        self._num_collectives = Counter()
        self.add_group("0", range(world_size))

    def add(self, table, **columns):
        """Add a row to any table, and return it."""
        row = {"step": self.step, "seq": self._next_seq, "time_ns": round(1e9 * self.time_s)} | columns
        unknown = columns.keys() - _COLUMNS[table]
        assert not unknown, f"{table} has no columns {unknown}"
        self.rows[table].append(row)
        self._next_seq += 1
        return row

    def add_group(self, name, members):
        self.add("groups", group=name, members=list(members), backend="gloo")

    def add_module(self, name, parameters=(), source="model.py:1"):
        parent = name.rpartition(".")[0] or None
        self.add("modules", name=name, parent=parent, type="model.Layer", source=source, parameters=list(parameters))

    @contextlib.contextmanager
    def call(self, kind, name, phase="forward", *, source="train.py:1", arguments=None):
        """Yield the row of a call. Calls that are made inside the block are its children."""
        row = self.add(
            "calls",
            kind=kind,
            name=name,
            module=name if kind == "module" else self._open_call("module"),
            parent=self._open_call("seq"),
            phase=phase,
            microbatch=0,
            stack=self._stack(source),
            arguments=arguments and json.dumps(arguments),
        )
        self._open_calls.append(row)
        yield row
        self._open_calls.pop()

    def record(self, call, role, tensor, **columns):
        """Add a tensor of a call. `columns` replace what it takes from the call."""
        inherited = {column: call.get(column) for column in ("kind", "name", "module", "phase")}
        slot = "0" if role in ("input", "grad_input", "loss") else ""
        own = {"call": call.get("seq"), "role": role, "slot": slot, "microbatch": 0}
        return self.add("records", **inherited | own | tensor.columns() | columns)

    def record_parameter(self, call, role, name, tensor, **columns):
        """Add a parameter or a buffer, or a parameter's gradient or optimizer state."""
        module = name.rpartition(".")[0]
        return self.record(call, role, tensor, kind="parameter", name=name, module=module, **columns)

    def forward(self, name, input, output, *, kind="module", source="model.py:2"):
        """Add a whole call of a module or an operator."""
        with self.call(kind, name, source=source) as call:
            self.record(call, "input", input)
            self.record(call, "output", output)
        return call

    def issue(self, op, *, group="0", numel=4, phase="user", source="train.py:2", **columns):
        """Start a collective, a send or a receive, and return its call."""
        place = {"phase": phase, "module": self._open_call("module"), "stack": self._stack(source)}
        defaults = {"op": op, "group": group}
        if op not in P2P_OPS:
            self._num_collectives[group] += 1
            defaults["group_seq"] = self._num_collectives[group]
        if op != "barrier":
            defaults |= {"dtype": "float32", "input_numels": [numel], "output_numels": [numel]}
        if op in REDUCING_OPS:
            defaults["reduce_op"] = "SUM"
        seq = self.add("collectives", **place | defaults | columns)["seq"]
        return self.add("calls", seq=seq, kind="collective", name=op, parent=self._open_call("seq"), **place)

    def complete(self, call, error=None):
        self.add("completions", call=call["seq"], error=error)

    def collective(self, op, input=None, output=None, *, wait_s=0.0, **options):
        """Add a collective, a send or a receive that completes."""
        call = self.issue(op, **options)
        if input:
            self.record(call, "input", input)
        self.time_s += wait_s
        if output:
            self.record(call, "output", output)
        self.complete(call)
        return call

    def event(self, event):
        """Add one of `probe.storage.events`."""
        self.add("events", kind=event.kind, data=event.to_json())

    def stall(self, *blocked_in, for_s=1.0, source="train.py:3", **fields):
        """Stand still, in these collective calls or outside any. The rank counts as running until `end` is called."""
        seqs = [call["seq"] for call in blocked_in]
        self.event(events.Stall(for_s, for_s, seqs, source=source, frames=[f"{source} in train"], **fields))
        self.ending = manifest.Ending()

    def log(self, **scalars):
        for name, value in scalars.items():
            self.add("scalars", name=name, value=value)

    def monitor(self, name, tensor, **metrics):
        for metric, value in metrics.items():
            self.add("monitors", name=name, tensor=tensor, slot="", metric=metric, value=value)

    def end_step(self, ended_by="user", signals=None):
        """With `signals`, the step also gets a row of `coverage`."""
        if signals is not None:
            self.add("coverage", signals=list(signals))
        self.add("steps", ended_by=ended_by)
        self.step += 1

    def end(self, state, **fields):
        """Set how the rank ended. By default it has returned."""
        self.ending = manifest.Ending(state=state, **{"time_ns": 1} | fields)

    def batches(self, num_rows=None):
        """The rows so far as tables, cut after each `num_rows` of them."""
        by_batch = defaultdict(lambda: defaultdict(list))
        for table, rows in self.rows.items():
            for row in rows:
                by_batch[row["seq"] // num_rows if num_rows else 0][table].append(row)
        for _, batch in sorted(by_batch.items()):
            yield {table: pa.Table.from_pylist(rows, TABLES[table]) for table, rows in batch.items()}

    def _open_call(self, column):
        return self._open_calls[-1][column] if self._open_calls else None

    def _stack(self, source):
        if source not in self._stacks:
            self._stacks[source] = len(self._stacks) + 1
            self.add("stacks", stack=self._stacks[source], source=source, frames=[f"{source} in train"])
        return self._stacks[source]


class RunBuilder:
    """The ranks of one world. `config` is what their manifests tell of the capture options."""

    def __init__(self, num_ranks=1, *, hang_timeout_s=None, **config):
        # A rank that is taken out of this list leaves no files.
        self.ranks = [RankBuilder(number, num_ranks) for number in range(num_ranks)]
        self.config = {"level": "module", "task": "statistics", "steps": "all", "ranks": "all"} | config
        self._manifest = manifest.RankManifest(world_size=num_ranks, hang_timeout_s=hang_timeout_s)

    def write(self, rows_per_segment=None):
        """Store the rows so far in a new temporary folder, and return it. By default, a rank has one segment."""
        folder = Path(tempfile.mkdtemp(dir=_RUNS.name))
        manifest.create_run(Folder(folder))
        for rank in self.ranks:
            files = RankFiles(folder, 0, DEFAULT_WORLD, rank.number)
            part = PartWriter(files, first_segment=0)
            for batch in rank.batches(rows_per_segment):
                part.add(batch)
            part.finish()
            own = {"config": self.config, "ending": rank.ending, "num_segments": part.num_segments}
            manifest.write_rank(files, self._manifest.model_copy(update=own))
        return folder

    def open(self, **options):
        return probe.open(self.write(), **options)


def summary(finding):
    return finding.kind, finding.severity, finding.step, finding.ranks


def only_finding(job):
    findings = job.open().findings
    assert len(findings) == 1, findings
    return findings[0]
