"""Steps of any length, such as one with a whole evaluation in it. The limits are lowered, so that these are short."""

import pickle
import tempfile
import tracemalloc

import pyarrow as pa
import pytest
from run_builder import Tensor, summary
from simulated_training import INF, NAN, OTHER_BITS, Training

import probe
from probe.analysis.ingest import rank_updates, stored_rows
from probe.analysis.state import chunks, kept_collectives, nonfinite_sample, spill
from probe.checks import registry
from probe.storage.manifest import RankManifest

ROWS_PER_SEGMENT = 200
MASKED = Tensor("mask", num_neg_inf=16)
# A memory pool must outlive its buffers, and some of those stay in caches.
_POOLS = []


@pytest.fixture(autouse=True)
def low_limits(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_ROWS", ROWS_PER_SEGMENT)
    monkeypatch.setattr(chunks, "MAX_UNPACKED_BYTES", 100_000)
    monkeypatch.setattr(stored_rows, "NUM_SEGMENTS_CACHED", 1)
    monkeypatch.setattr(spill, "MAX_ITEMS_IN_MEMORY", 20)
    monkeypatch.setattr(nonfinite_sample, "MAX_NONFINITE", 70)
    monkeypatch.setattr(nonfinite_sample, "NUM_LEADING", 5)
    monkeypatch.setattr(kept_collectives, "MAX_CALLS", 20)
    monkeypatch.setattr(kept_collectives, "NUM_AT_EACH_END", 5)


def evaluate(job, num_batches, nan_in=(), odd_size_in=None):
    """Each batch has a mask, a logged number and an all-reduce. Faults are on the last rank, in `Net.fc2`."""
    for batch in range(num_batches):
        for rank in job.ranks:
            is_last = rank is job.ranks[-1]
            given = Tensor(f"batch {batch}")
            output = Tensor(f"output {batch}", num_nan=int(is_last and batch in nan_in))
            with rank.call("module", "Net", source="train.py:20") as call:
                rank.record(call, "input", given)
                rank.forward("Net.act", given, MASKED)
                rank.forward("Net.fc2", given, output)
                rank.record(call, "output", output)
            total = Tensor(f"total {batch}", num_nan=int(batch in nan_in))
            rank.collective("all_reduce", output, total, numel=8 if is_last and batch == odd_size_in else 4)
            rank.log(accuracy=batch)


def with_evaluation(num_batches, num_ranks=2, **faults):
    job = Training(num_ranks)
    job.train(2)
    evaluate(job, num_batches, **faults)
    job.train(2)
    return job


def judge_stored(job, checks=()):
    folder = job.write(ROWS_PER_SEGMENT)
    return lambda: probe.open(folder, checks=checks).findings


def judge_live(job, checks=()):
    """As the coordinator does, while the ranks take turns."""
    updates = []
    for rank in job.ranks:
        for turn, batch in enumerate(rank.batches(ROWS_PER_SEGMENT)):
            updates.append((turn, rank.number, pickle.dumps(rank_updates.pack(batch))))

    def judge():
        diagnosis = registry.new_diagnosis(checks)
        for rank in job.ranks:
            manifest = RankManifest(world_size=len(job.ranks), config=job.config, ending=rank.ending)
            diagnosis.describe(rank.number, manifest)
        for _, number, update in sorted(updates):
            diagnosis.add(number, pickle.loads(update))
        for rank in job.ranks:
            diagnosis.exhaust(rank.number)
        return diagnosis.verdict().findings

    return judge


both_ways = pytest.mark.parametrize("judge", [judge_stored, judge_live])


def peak_bytes(function):
    """Of Python's objects and of Arrow's buffers."""
    default_pool = pa.default_memory_pool()
    pool = pa.proxy_memory_pool(default_pool)
    _POOLS.append(pool)
    pa.set_memory_pool(pool)
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1] + pool.max_memory()
    finally:
        tracemalloc.stop()
        pa.set_memory_pool(default_pool)


@pytest.mark.slow
@both_ways
def test_memory_does_not_follow_the_length_of_a_step(judge):
    short, long = (judge(with_evaluation(num_batches, nan_in=[90])) for num_batches in (100, 300))
    short()  # imports and caches
    # What grows is a note of where each segment is, and these are tiny. A batch's rows would take over 5 kB.
    assert (peak_bytes(long) - peak_bytes(short)) / 200 < 1000


@both_ways
def test_masks_in_a_long_step_are_healthy(judge):
    assert judge(with_evaluation(100))() == []


@both_ways
@pytest.mark.parametrize("nan_in", [[0], [57], [99], range(31, 100)])
def test_a_nan_anywhere_in_a_long_step_is_placed(judge, nan_in):
    job = with_evaluation(100, nan_in=nan_in)
    first_nan = next(row for row in job.ranks[1].rows["records"] if row["num_nan"])
    (finding,) = judge(job)()
    assert summary(finding) == ("overflow", "error", 2, [1])
    assert finding.where == "Net.fc2 (model.py:1)"
    assert finding.evidence["birth"]["seq"] == first_nan["seq"]


@both_ways
def test_a_nan_is_followed_through_a_collective_in_the_middle_of_a_long_step(judge):
    job = Training(2)
    job.train(2)
    evaluate(job, 50)
    broken = Tensor("broken", num_nan=1)
    job.ranks[0].collective("broadcast", output=broken, root=1)
    job.ranks[0].forward("Net", broken, broken)
    job.ranks[1].collective("broadcast", broken, broken, root=1)
    evaluate(job, 50)
    job.step()
    (finding,) = judge(job)()
    assert summary(finding) == ("overflow", "error", 2, [1])
    assert "reached rank 0 through broadcast #53" in finding.message


@both_ways
def test_every_collective_of_a_long_step_is_compared(judge):
    finding = judge(with_evaluation(100, num_ranks=3, odd_size_in=50))()[0]
    assert summary(finding) == ("collective_mismatch", "error", 2, [2])
    assert "#53" in finding.message


def test_nans_that_were_not_followed_are_told_of():
    job = Training()
    job.train(2)
    for batch in range(100):
        job.ranks[0].forward("Net.act", Tensor(), Tensor(f"missing data {batch}", num_nan=3))
    job.step()
    (finding,) = judge_stored(job)()
    assert summary(finding) == ("not_followed", "info", 2, [0])
    assert finding.headline.startswith("98 tensors with a NaN or +Inf")


class Counts(probe.Check):
    def update(self, step):
        if step.number == 2:
            evidence = {"records": step.records().num_rows, "values": step.scalars()["value"].to_pylist()}
            yield probe.Finding.create("counts", "info", "counted", evidence=evidence)


@pytest.mark.parametrize("has_temporary_folder", [True, False])
@both_ways
def test_a_users_check_gets_all_rows_of_a_long_step(judge, has_temporary_folder, monkeypatch, tmp_path):
    job = with_evaluation(100, num_ranks=1)
    judged = judge(job, [Counts()])
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path if has_temporary_folder else tmp_path / "absent"))
    (finding,) = judged()
    num_records = sum(row["step"] == 2 for row in job.ranks[0].rows["records"])
    assert finding.evidence == {"records": num_records, "values": list(range(100))}
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("faults", "num_steps"),
    [
        ({"act.output": NAN}, 1),
        ({"fc2.grad_input": INF}, 1),
        ({"fc1.updated": OTHER_BITS}, 1),
        ({"lr": 0.2}, 1),
        ({"input": {"size": 3.0}}, 18),
    ],
)
def test_findings_do_not_depend_on_where_segments_end(faults, num_steps, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_ROWS", 1)
    job = Training(3, monitors={"every": 1})
    job.step()
    job.train(num_steps, {1: faults})
    whole = job.open().findings
    assert whole
    assert probe.open(job.write(rows_per_segment=23)).findings == whole
