"""DeepSpeed's ZeRO-3. One start of the program runs all its jobs, and each is an attempt of the run."""

import pytest
from harness import SLOW_LEVELS, run_job
from jobs import column, only_error, rows

import probe

JOBS = ("healthy", "shard", "passes")


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    return run_job(tmp_path_factory.mktemp("bare"), "zero3.py", *JOBS)


@pytest.fixture(scope="module", params=SLOW_LEVELS)
def level(request):
    return request.param


@pytest.fixture(scope="module")
def recorded(tmp_path_factory, level):
    """The job, and the run of each name."""
    folder = tmp_path_factory.mktemp(level)
    job = run_job(folder, "zero3.py", *JOBS, level=level)
    return job, {name: probe.open(folder / "run", attempt=attempt) for attempt, name in enumerate(JOBS)}


def test_no_loss_changes_with_or_without_a_fault(bare, recorded):
    job, _ = recorded
    assert len(bare.losses[1]) == 2 * (22 + 3 + 5)
    assert job.losses == bare.losses


def test_a_healthy_job_is_quiet_and_its_steps_are_the_engines(recorded):
    run = recorded[1]["healthy"]
    assert run.findings == []
    assert column(run, "SELECT ended_by FROM steps WHERE rank = 0 ORDER BY step") == ["update"] * 22 + ["exit"]
    passes = rows(run, "SELECT step, microbatch FROM calls WHERE name = 'Model' AND rank = 0 ORDER BY seq")
    assert passes == [(step, microbatch) for step in range(22) for microbatch in range(2)]


def test_a_nan_in_one_ranks_shard(recorded):
    error = only_error(recorded[1]["shard"])
    assert (error.kind, error.step, error.ranks) == ("overflow", 2, [1])
    assert error.where == "Model.blocks.1.up.weight"


def test_an_overflow_in_one_ranks_forward_pass(recorded, level):
    error = only_error(recorded[1]["passes"])
    assert (error.kind, error.step, error.ranks) == ("overflow", 4, [1])
    # Level auto names the block, unless the earlier fault has made it look closer.
    assert error.where.startswith({"auto": "Model.blocks.0", "module": "Model.blocks.0.down"}[level])
    assert "it was not replayed, for DeepSpeed's ZeRO-3 holds its weights" in error.details


def test_an_update_that_the_engine_drops_over_one_ranks_gradient(recorded):
    (warning,) = [finding for finding in recorded[1]["passes"].findings if finding.severity == "warning"]
    assert (warning.kind, warning.step, warning.ranks) == ("overflow", 1, [1])
    assert "Model.blocks.1" in warning.where and warning.evidence["dropped_steps"] == [1]
