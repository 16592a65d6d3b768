"""The data of the charts that line an RL job's processes up by weight version."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from probe.analysis.ingest.columns import filled

MAX_LINES = 16
MAX_POINTS = 300
_HOLDER_COLUMNS = ["role", "worker", "model", "trained_model"]


class Holder(NamedTuple):
    """One model in one process, and a summary of its rows in the view `weight_versions`."""

    role: str
    worker: str
    model: str
    trained_model: str
    num_checks: int
    newest_version: int | None
    largest_lag: int | None
    num_flawed: int


class Versions(NamedTuple):
    """Trainers come first, and then the copies that are worst off. Only the first `MAX_LINES` have a line."""

    holders: list[Holder]
    lines: list[dict[str, Any]]


def of_timeline(timeline: pa.Table) -> Versions | None:
    """None if no process holds a copy."""
    if "copy" not in pc.unique(timeline["role"]).to_pylist():
        return None
    aggregates = [("time_ns", "count"), ("version", "max"), ("lag", "max"), ("is_flawed", "sum")]
    groups = timeline.group_by(_HOLDER_COLUMNS, use_threads=False).aggregate(aggregates)
    columns = [*_HOLDER_COLUMNS, *map("_".join, aggregates)]
    holders = [Holder(*row.values()) for row in groups.select(columns).to_pylist()]
    holders.sort(key=lambda holder: (holder.role == "copy", -holder.num_flawed, -(holder.largest_lag or 0)))
    start_ns = pc.min(timeline["time_ns"]).as_py()
    return Versions(holders, [_line(timeline, holder, start_ns) for holder in holders[:MAX_LINES]])


def _line(timeline: pa.Table, holder: Holder, start_ns: int) -> dict[str, Any]:
    rows = timeline
    for column in _HOLDER_COLUMNS:
        rows = rows.filter(pc.field(column) == getattr(holder, column))
    rows = rows.take(_worst_of_neighbours(rows))
    line: dict[str, Any] = rows.select(["version", "trainer_step", "lag", "is_flawed"]).to_pydict()
    line["seconds"] = (rows["time_ns"].to_numpy() - start_ns) / 1e9
    return line | {"name": f"{holder.model} on {holder.worker}", "is_trainer": holder.role == "trainer"}


def _worst_of_neighbours(rows: pa.Table) -> NDArray[Any]:
    """The rows to draw: a flawed one, or else the one that lags most, or else the last."""
    priorities = np.where(rows["is_flawed"].to_numpy(), np.inf, filled(rows["lag"], 0))
    buckets = np.array_split(np.arange(rows.num_rows), min(rows.num_rows, MAX_POINTS))
    return np.array([bucket[-1 - priorities[bucket[::-1]].argmax()] for bucket in buckets])
