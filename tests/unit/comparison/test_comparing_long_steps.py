"""Steps with too many tensors to compare them all. The limits are lowered, so that these are short."""

import pytest
from comparisons import cause, problems, rows
from run_builder import Tensor
from simulated_training import Training

import probe
from probe.comparison import compare_run
from probe.comparison.pairing import readers

THINNED = "not all forward passes without a gradient, as of an evaluation, are compared in step 1"


@pytest.fixture(autouse=True)
def low_limit(monkeypatch):
    monkeypatch.setattr(readers, "MAX_RECORDS_HELD", 60)


def with_evaluation(num_batches, *, doubled_batch=None, faults=None, rows_per_segment=50):
    job = Training()
    job.step()
    for batch in range(num_batches):
        output = Tensor("doubled", size=2.0) if batch == doubled_batch else Tensor(f"output {batch}")
        job.ranks[0].forward("Net", Tensor(f"batch {batch}"), output)
    job.step({0: faults or {}})
    job.step()
    return job.write(rows_per_segment)


@pytest.mark.slow
def test_the_tensors_that_are_held_do_not_follow_the_length_of_a_step():
    for num_batches in (100, 800):
        comparison = probe.compare(with_evaluation(num_batches), with_evaluation(num_batches, rows_per_segment=77))
        assert not problems(comparison)
        assert "bit-identical" in str(comparison)
        assert 60 < len(rows(comparison, step=1)) < 100


def test_the_training_after_a_long_evaluation_is_compared():
    comparison = probe.compare(with_evaluation(100, faults={"act.output": {"size": 2.0}}), with_evaluation(100))
    assert cause(comparison)[1:] == (1, "Net.act")


def test_the_start_of_a_long_evaluation_is_compared():
    comparison = probe.compare(with_evaluation(100, doubled_batch=3), with_evaluation(100))
    assert cause(comparison)[1:] == (1, "Net")


@pytest.mark.parametrize("reference_batches", [0, 100, 150])
def test_a_difference_in_what_is_left_out_does_not_read_as_agreement(reference_batches):
    comparison = probe.compare(with_evaluation(100, doubled_batch=70), with_evaluation(reference_batches))
    (problem,) = problems(comparison)
    assert problem.startswith(THINNED)
    assert "bit-identical in" not in str(comparison)


def test_a_step_that_is_too_long_even_without_its_evaluation_is_left_out(monkeypatch):
    monkeypatch.setattr(compare_run, "MAX_STEP_RECORDS", 50)
    comparison = probe.compare(with_evaluation(100, doubled_batch=3), with_evaluation(100))
    (problem,) = problems(comparison)
    assert problem.startswith("nothing is compared in step 1")
    assert rows(comparison, step=2)
    assert not rows(comparison, step=1)
