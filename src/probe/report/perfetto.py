"""The timeline of steps and collectives, in the JSON trace format that Perfetto opens."""

import itertools
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from probe.storage.layout import appearing

Row = dict[str, Any]
# A world, and a rank in it.
Key = tuple[str, int]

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


def write(calls: pa.Table, steps: pa.Table, hosts: Mapping[Key, str], path: Path) -> None:
    """Of the results of `CALLS` and `STEPS`."""
    with appearing(path) as hidden, hidden.open("w") as file:
        file.write('{"displayTimeUnit": "ms", "traceEvents": [')
        for number, event in enumerate(_events(calls, steps, hosts)):
            file.write(f"{',' * bool(number)}\n{json.dumps(event)}")
        file.write("\n]}\n")


def _events(calls: pa.Table, steps: pa.Table, hosts: Mapping[Key, str]) -> Iterator[Row]:
    """A rank is a process. Calls that overlap go on lanes of their own, since slices on one must nest."""
    offsets_ns, has_worlds = _clock_offsets(calls, hosts), len({world for world, _ in hosts}) > 1
    processes = {key: number for number, key in enumerate(sorted(hosts), 1)}
    firsts: dict[Key, int] = {}
    lasts = []
    for table, column in itertools.product((calls, steps), ("time_ns", "completed_ns")):
        for row in (
            table.group_by(["world", "rank"]).aggregate([(column, "min"), (column, "max")]).drop_null().to_pylist()
        ):
            key = row["world"], row["rank"]
            firsts[key] = min(firsts.get(key, 1 << 63), row[f"{column}_min"])
            lasts.append(row[f"{column}_max"] - offsets_ns[hosts[key]])
    zero_ns, end_ns = min(first - offsets_ns[hosts[key]] for key, first in firsts.items()), max(lasts)
    end_ns += (end_ns - zero_ns) // 20  # so that a call that never completed can be seen
    lanes: dict[tuple[Key, str], list[list[int]]] = defaultdict(list)
    threads = itertools.count(len(processes) + 1)
    for (world, rank), process in processes.items():
        name = f"{f'{world} ' * has_worlds}rank {rank} on {hosts[world, rank]}"
        yield {"ph": "M", "name": "process_name", "pid": process, "args": {"name": name}}
    for row in (row for table in (steps, calls) for batch in table.to_batches(10_000) for row in batch.to_pylist()):
        key, track = (row["world"], row["rank"]), f"group {row['group']}" if "op" in row else "steps"
        offset_ns, is_open = offsets_ns[hosts[key]], row["completed_ns"] is None
        start_ns = (row["time_ns"] or firsts[key]) - offset_ns
        stop_ns = max(start_ns, end_ns if is_open else row["completed_ns"] - offset_ns)
        lane = next((each for each in lanes[key, track] if each[1] <= start_ns), None)
        if lane is None:
            lanes[key, track].append(lane := [next(threads), 0])
            yield {"ph": "M", "name": "thread_name", "pid": processes[key], "tid": lane[0], "args": {"name": track}}
        lane[1] = stop_ns
        yield {
            "ph": "X",
            "name": (row.get("op") or f"step {row['step']}") + " (never completed)" * is_open,
            "pid": processes[key],
            "tid": lane[0],
            "ts": (start_ns - zero_ns) // 1000,
            "dur": (stop_ns - zero_ns) // 1000 - (start_ns - zero_ns) // 1000,
            "args": {name: row[name] for name in _DETAILS if row.get(name) is not None},
        }


def _clock_offsets(calls: pa.Table, hosts: Mapping[Key, str]) -> dict[str, int]:
    """By host, against the first one's. An all-reduce or an all-gather ends at about one time on all its ranks."""
    offsets = dict.fromkeys((hosts[key] for key in sorted(hosts)), 0)
    joint = calls.filter(pc.field("op").isin(["all_reduce", "all_gather", "barrier"]) & pc.field("error").is_null())
    joint = joint.select(["world", "rank", "members", "match", "completed_ns"]).drop_null()
    ends: dict[str, dict[Any, int]] = defaultdict(dict)
    for batch in joint.to_batches(10_000) if len(offsets) > 1 else ():
        for row in batch.to_pylist():
            ends[hosts[row["world"], row["rank"]]][row["world"], row["members"], row["match"]] = row["completed_ns"]
    known: dict[Any, int] = {}
    for host in offsets:
        if apart := [end - known[match] for match, end in ends[host].items() if match in known]:
            offsets[host] = int(np.median(apart))
        known = {match: end - offsets[host] for match, end in ends[host].items()} | known
    return offsets
