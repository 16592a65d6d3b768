"""Ranks that raised or died, apart from those that only lost a peer."""

import pytest
from run_builder import RunBuilder, Tensor, only_finding, summary

import probe
from probe.storage import events, orders
from probe.storage.remote.stores import Folder

KEY_ERROR = {"error": "KeyError: 'key'", "source": "model.py:9", "where": "Net.head", "traceback": "Traceback ..."}


def after_a_step():
    job = RunBuilder(3)
    for rank in job.ranks:
        rank.collective("all_reduce")
        rank.end_step()
    return job


@pytest.mark.parametrize("state", ["returned", "running", "stopped", "interrupted"])
def test_other_endings_are_no_crash(state):
    job = after_a_step()
    for rank in job.ranks:
        rank.end(state)
    assert job.open().findings == []


def test_a_rank_that_raises_is_named_and_not_those_that_lose_it():
    job = after_a_step()
    for rank in job.ranks[:2]:
        rank.complete(rank.issue("all_reduce"), error="Connection closed by peer")
        rank.end("raised", error="RuntimeError: Connection closed by peer")
    job.ranks[2].end("raised", **KEY_ERROR)
    finding = only_finding(job)
    assert summary(finding) == ("crash", "error", 1, [2])
    assert (finding.where, finding.source) == ("Net.head (model.py:9)", "model.py:9")
    assert (finding.evidence["victims"], finding.evidence["traceback"]) == ([0, 1], "Traceback ...")
    assert "rank 2 raised KeyError: 'key'" in finding.message
    assert "ranks 0-1 then waited in all_reduce #2" in finding.message


def test_one_error_on_several_ranks_is_one_finding_and_another_error_is_another():
    job = after_a_step()
    job.ranks[0].end("raised", **KEY_ERROR)
    job.ranks[1].end("raised", error="ValueError: no", source="data.py:3")
    job.ranks[2].end("raised", **KEY_ERROR)
    findings = job.open().findings
    assert [summary(finding) for finding in findings] == [("crash", "error", 1, [0, 2]), ("crash", "error", 1, [1])]


@pytest.mark.parametrize(
    ("cause", "phrase"), [(None, "out-of-memory killer"), ("host lost", "host's power"), ("terminated", "a scheduler")]
)
def test_a_death_is_placed_after_the_last_call(cause, phrase):
    job = after_a_step()
    job.ranks[1].forward("Net.fc1", Tensor(), Tensor())
    job.ranks[1].end("died", cause=cause)
    finding = only_finding(job)
    assert summary(finding) == ("crash", "error", 1, [1])
    assert finding.where == "after Net.fc1 (model.py:2)"
    assert phrase in finding.message


@pytest.mark.parametrize("death", [{"cause": "terminated"}, {"time_ns": 0}])
def test_ranks_that_a_launcher_ends_afterwards_are_victims(death):
    job = after_a_step()
    job.ranks[0].end("died", **death)
    job.ranks[1].end("raised", **KEY_ERROR)
    finding = only_finding(job)
    assert (finding.ranks, finding.evidence["victims"]) == ([1], [0])


GB = 10**9


def test_a_leak_is_told_with_its_rate():
    job = after_a_step()
    rank = job.ranks[1]
    for step in range(1, 60):
        rank.event(events.Memory("device", (20 + step) * GB, (60 - step) * GB, 80 * GB))
        rank.end_step()
    rank.end("raised", error="OutOfMemoryError: CUDA out of memory", source="model.py:9")
    finding = only_finding(job)
    assert finding.details[1:] == (
        "its device memory grew from 22 GB at step 2 to 79 GB at step 59, about 1 GB a step",
        "only 1 GB of the device's 80 GB were left",
    )
    assert "kept from step to step" in finding.advice


def test_a_kill_is_placed_where_the_memory_rose():
    job = after_a_step()
    rank = job.ranks[1]
    rank.event(events.Memory("host", 2 * GB, 60 * GB, 64 * GB))
    rank.end_step()
    for used, source in ((3, "train.py:1"), (30, "save.py:8"), (60, "save.py:8"), (61, "save.py:9")):
        rank.event(events.Memory("host", used * GB, (62 - used) * GB, 64 * GB, source))
    rank.end("died", error="SIGKILL", signal="SIGKILL")
    finding = only_finding(job)
    assert (finding.source, finding.evidence["signal"]) == ("save.py:8", "SIGKILL")
    assert "in this step its host memory rose from 2 GB to 61 GB, mostly while it ran save.py:8" in finding.details


@pytest.mark.parametrize(("xid", "culprits"), [(79, [[2]]), (31, [[0, 1], [2]])])
def test_a_device_that_has_failed_is_named_and_not_the_peers_that_raise_over_it(xid, culprits):
    job = after_a_step()
    for rank in job.ranks[:2]:
        rank.end("raised", error="DistBackendError: NCCL error")
    job.ranks[2].event(events.DeviceHealth("cuda:2", "GPU-c", (xid,)))
    job.ranks[2].end("raised", error="AcceleratorError: CUDA error: unspecified launch failure")
    findings = job.open().findings
    assert [finding.ranks for finding in findings] == culprits
    assert f"for cuda:2 (GPU-c) of host unknown, NVML reports Xid {xid}" in findings[-1].details
    assert ("out of service" in findings[-1].advice) == (xid == 79)


@pytest.mark.parametrize(("stop", "expected"), [(None, [[1]]), ("an overflow", [])])
def test_a_sigterm_beside_a_stopped_rank_is_a_crash_unless_the_job_was_told_to_stop(stop, expected):
    job = RunBuilder(2)
    for rank in job.ranks:
        rank.collective("all_reduce")
        rank.end_step()
    job.ranks[0].end("stopped")
    job.ranks[1].end("died", cause="terminated", error="SIGTERM")
    folder = job.write()
    orders.write(Folder(folder), 0, "default", orders.Orders(stop=stop))
    assert [finding.ranks for finding in probe.open(folder).findings if finding.kind == "crash"] == expected
