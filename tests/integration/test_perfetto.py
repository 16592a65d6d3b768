"""The timeline of collectives, as a trace."""

import json
import time

import pyarrow as pa
import torch
import torch.distributed as dist
from commands import command
from jobs import rank

import probe
from probe.report import perfetto


def slices(path):
    """By process and track, in the order of their starts."""
    events = json.loads(path.read_text())["traceEvents"]
    names = {(event["pid"], event.get("tid")): event["args"]["name"] for event in events if event["ph"] == "M"}
    found = {}
    for event in sorted((event for event in events if event["ph"] == "X"), key=lambda event: event["ts"]):
        process = names[event["pid"], None].partition(" on ")[0]
        track = names[event["pid"], event["tid"]]
        found.setdefault((process, track), []).append(event)
    return found


def test_a_wait_is_a_long_slice_and_calls_that_overlap_get_lanes(record_ranks, tmp_path):
    def train():
        for _ in range(2):
            if rank() == 1:
                time.sleep(0.2)
            for work in [dist.all_reduce(torch.ones(size), async_op=True) for size in (3, 5)]:
                work.wait()
            probe.step()

    path = record_ranks(train, 2).path
    assert command("export", path, "--format", "perfetto", "--steps", 1, "-o", tmp_path / "a.json").returncode == 0
    found = slices(tmp_path / "a.json")
    (first, second), (late, _) = found["rank 0", "group 0"], found["rank 1", "group 0"]
    assert [event["args"]["elements"] for event in (first, second)] == [3, 5] and first["tid"] != second["tid"]
    assert first["args"]["match"] == late["args"]["match"] and first["ts"] + first["dur"] >= late["ts"]
    assert [event["name"] for event in found["rank 0", "steps"]] == ["step 1"]


def test_hosts_clocks_are_brought_in_line_and_an_open_call_lasts_to_the_end(tmp_path):
    def call(number, match, start_ms, end_ms):
        clock_ns = (1 + number) * 3600 * 10**9
        times = {"time_ns": clock_ns + start_ms * 10**6, "completed_ns": end_ms and clock_ns + end_ms * 10**6}
        names = {"op": "all_reduce", "group": "0", "match": match, "members": 0, "error": None}
        return {"world": "default", "rank": number, "step": 0, **times, **names}

    calls = pa.Table.from_pylist([call(0, "#1", 0, 10), call(0, "#2", 20, None), call(1, "#1", 9, 10)])
    perfetto.write(calls, calls.slice(0, 0), {("default", 0): "a", ("default", 1): "b"}, tmp_path / "a.json")
    assert [
        [(event["name"], event["ts"], event["dur"]) for event in lane] for lane in slices(tmp_path / "a.json").values()
    ] == [
        [("all_reduce", 0, 10_000), ("all_reduce (never completed)", 20_000, 1000)],
        [("all_reduce", 9000, 1000)],
    ]
