"""The timeline of steps and collectives, in the JSON trace format that Perfetto opens."""

import itertools
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from probe.storage.layout import atomic_write

Row = dict[str, Any]
# A world, and a rank in it.
RankKey = tuple[str, int]

CALLS = """
SELECT world, rank, step, time_ns, completed_ns, op, "group", match, peer, dtype, reduce_op, module, source, error,
    coalesce(nullif(list_sum(input_numels), 0), list_sum(output_numels))::BIGINT AS elements, hash(members) AS members
FROM aligned WHERE time_ns > 0 ORDER BY world, rank, time_ns
"""
STEPS = """
SELECT world, rank, step, ended_by, time_ns AS completed_ns,
    lag(time_ns) OVER (PARTITION BY world, rank ORDER BY seq) AS time_ns
FROM steps WHERE steps.time_ns > 0 ORDER BY world, rank, seq
"""
_DETAILS = ("step", "match", "peer", "elements", "dtype", "reduce_op", "module", "source", "error", "ended_by")
# These end at about one time on all their ranks.
_SYNCHRONIZING_OPS = ["all_reduce", "all_gather", "barrier"]


@dataclass
class _Lane:
    """A thread in the trace. Calls that overlap go on lanes of their own, since slices on one must nest."""

    thread_id: int
    busy_until_ns: int = 0


def write(calls: pa.Table, steps: pa.Table, hosts: Mapping[RankKey, str], path: Path) -> None:
    """Write the results of the queries `CALLS` and `STEPS` as a trace, in which each rank is a process."""
    with atomic_write(path) as hidden, hidden.open("w") as file:
        file.write('{"displayTimeUnit": "ms", "traceEvents": [')
        separator = "\n"
        for event in _Trace(calls, steps, hosts).events():
            file.write(f"{separator}{json.dumps(event)}")
            separator = ",\n"
        file.write("\n]}\n")


class _Trace:
    def __init__(self, calls: pa.Table, steps: pa.Table, hosts: Mapping[RankKey, str]) -> None:
        self._calls = calls
        self._steps = steps
        self._hosts = hosts
        self._process_ids = {key: number for number, key in enumerate(sorted(hosts), 1)}
        self._thread_ids = itertools.count(len(hosts) + 1)
        self._lanes: dict[tuple[RankKey, str], list[_Lane]] = defaultdict(list)

        offsets_by_host = _clock_offsets(calls, hosts)
        self._offsets_ns = {key: offsets_by_host[host] for key, host in hosts.items()}
        # By each rank's own clock.
        self._first_ns, last_ns = _first_and_last_times(calls, steps)
        self._zero_ns = min(time_ns - self._offsets_ns[key] for key, time_ns in self._first_ns.items())
        self._end_ns = max(time_ns - self._offsets_ns[key] for key, time_ns in last_ns.items())
        self._end_ns += (self._end_ns - self._zero_ns) // 20  # so that a call that never completed can be seen

    def events(self) -> Iterator[Row]:
        yield from self._process_names()
        for row in _rows(self._steps):
            yield from self._slice(row, track="steps", name=f"step {row['step']}")
        for row in _rows(self._calls):
            yield from self._slice(row, track=f"group {row['group']}", name=row["op"])

    def _process_names(self) -> Iterator[Row]:
        worlds = {world for world, _ in self._hosts}
        for (world, rank), process_id in self._process_ids.items():
            name = f"rank {rank} on {self._hosts[world, rank]}"
            if len(worlds) > 1:
                name = f"{world} {name}"
            yield {"ph": "M", "name": "process_name", "pid": process_id, "args": {"name": name}}

    def _slice(self, row: Row, track: str, name: str) -> Iterator[Row]:
        """The event of one step or call, after that of a new lane if it needs one."""
        key = row["world"], row["rank"]
        process_id = self._process_ids[key]
        # A rank's first step has no start of its own.
        start_ns = (row["time_ns"] or self._first_ns[key]) - self._offsets_ns[key]
        if row["completed_ns"] is None:
            stop_ns = self._end_ns
            name = f"{name} (never completed)"
        else:
            stop_ns = row["completed_ns"] - self._offsets_ns[key]
        stop_ns = max(start_ns, stop_ns)

        lanes = self._lanes[key, track]
        lane = next((lane for lane in lanes if lane.busy_until_ns <= start_ns), None)
        if lane is None:
            lane = _Lane(next(self._thread_ids))
            lanes.append(lane)
            yield {"ph": "M", "name": "thread_name", "pid": process_id, "tid": lane.thread_id, "args": {"name": track}}
        lane.busy_until_ns = stop_ns

        start_us = (start_ns - self._zero_ns) // 1000
        stop_us = (stop_ns - self._zero_ns) // 1000
        yield {
            "ph": "X",
            "name": name,
            "pid": process_id,
            "tid": lane.thread_id,
            "ts": start_us,
            "dur": stop_us - start_us,
            "args": {column: row[column] for column in _DETAILS if row.get(column) is not None},
        }


def _rows(table: pa.Table) -> Iterator[Row]:
    for batch in table.to_batches(10_000):
        yield from batch.to_pylist()


def _first_and_last_times(*tables: pa.Table) -> tuple[dict[RankKey, int], dict[RankKey, int]]:
    times_ns: dict[RankKey, list[int]] = defaultdict(list)
    for table, column in itertools.product(tables, ("time_ns", "completed_ns")):
        extremes = table.group_by(["world", "rank"]).aggregate([(column, "min"), (column, "max")])
        for row in _rows(extremes.drop_null()):
            times_ns[row["world"], row["rank"]] += [row[f"{column}_min"], row[f"{column}_max"]]
    first_ns = {key: min(times) for key, times in times_ns.items()}
    last_ns = {key: max(times) for key, times in times_ns.items()}
    return first_ns, last_ns


def _clock_offsets(calls: pa.Table, hosts: Mapping[RankKey, str]) -> dict[str, int]:
    """By host, how far its clock is ahead of the first host's, going by when the same collectives ended."""
    offsets_ns = dict.fromkeys((hosts[key] for key in sorted(hosts)), 0)
    if len(offsets_ns) == 1:
        return offsets_ns
    synchronizing = calls.filter(pc.field("op").isin(_SYNCHRONIZING_OPS) & pc.field("error").is_null())
    completed = synchronizing.select(["world", "rank", "members", "match", "completed_ns"]).drop_null()
    ends_by_host: dict[str, dict[Any, int]] = defaultdict(dict)
    for row in _rows(completed):
        host = hosts[row["world"], row["rank"]]
        ends_by_host[host][row["world"], row["members"], row["match"]] = row["completed_ns"]

    # By the first host's clock.
    known_ends: dict[Any, int] = {}
    for host in offsets_ns:
        ends = ends_by_host[host]
        differences = [end_ns - known_ends[call] for call, end_ns in ends.items() if call in known_ends]
        if differences:
            offsets_ns[host] = int(np.median(differences))
        for call, end_ns in ends.items():
            known_ends.setdefault(call, end_ns - offsets_ns[host])
    return offsets_ns
